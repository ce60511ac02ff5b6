"""The routes, and the guards in front of them."""

import asyncio
import gc
import hmac
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from importlib.metadata import version
from typing import Any

import msgspec
import numpy as np
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from recsys.config.commands import ServeSettings
from recsys.data import DataError
from recsys.serving import open_inference, plain, posting, recommending
from recsys.serving.batching import Batcher, Job
from recsys.serving.metrics import Metrics
from recsys.serving.open_inference import JSON_LENGTH_HEADER, MODEL_NAME, InferRequest, InferResponse
from recsys.serving.openapi import Operation, describe_routes
from recsys.serving.recommending import RecommendRequest, RecommendResponse
from recsys.serving.reloading import Models, Served
from recsys.serving.state.store import StateError, Store

Endpoint = Callable[[Request], Awaitable[Response]]
Answer = Callable[[Request, bytes], Awaitable[Response | msgspec.Struct]]
BODY_SECONDS = 30
LARGEST_BODIES_IN_FLIGHT = 8


class Service:
    """One worker's application. `models` are those of `run`, and then of any `retriever`."""

    def __init__(
        self, models: Sequence[Models], settings: ServeSettings, token: str | None, store: Store | None
    ) -> None:
        self._models, self._settings, self._store = models, settings, store
        self._token = None if token is None else token.strip().encode()
        self._metrics = Metrics(models, store)
        self._posting = posting.Posting(store, models, settings, self._metrics)
        self._batcher = Batcher(settings, self._metrics)
        self._requests_in_flight = self._bytes_in_flight = 0
        predict, infer = self._within_limits(self._predict), self._within_limits(self._infer)
        post, erase = (
            self._within_limits(route, scores=False) for route in (self._posting.post, self._posting.erase)
        )
        posts: Any = {
            "request": posting.PostRequest,
            "response": posting.PostResponse,
            "headers": (posting.KEY_HEADER,),
        }
        self._operations = [
            Operation("/predict", predict, "Score rows", plain.PredictRequest, plain.PredictResponse),
            Operation(
                "/recommend",
                self._within_limits(self._recommend),
                "A user's best items",
                RecommendRequest,
                RecommendResponse,
            ),
            Operation("/events", post, "Add rows of the log to the histories and rates", **posts),
            Operation("/side_tables/{name}", post, "Add or replace rows of a side table", **posts),
            Operation(
                "/erase", erase, "Remove a user's posted rows", posting.EraseRequest, posting.EraseResponse
            ),
            Operation("/v2/health/live", _constant_endpoint(live=True), "The server runs", needs_token=False),
            Operation(
                "/v2/health/ready", _constant_endpoint(ready=True), "It has a model", needs_token=False
            ),
            Operation("/v2", self._describe_server, "The server's name, version and extensions"),
            Operation("/metrics", self._show_metrics, "Prometheus metrics", media_type="text/plain"),
            Operation("/openapi.json", self._describe_routes, "This description"),
        ]
        for model in (f"/v2/models/{MODEL_NAME}", f"/v2/models/{MODEL_NAME}/versions/{{version}}"):
            self._operations += [
                Operation(f"{model}/infer", infer, "Score columns", InferRequest, InferResponse),
                Operation(f"{model}/ready", self._model_is_ready, "This model answers"),
                Operation(model, self._describe_model, "The model's inputs and outputs"),
            ]

    def application(self) -> Starlette:
        routes = [
            Route(
                operation.path,
                self._guarded(operation.endpoint) if operation.needs_token else operation.endpoint,
                methods=[operation.method],
            )
            for operation in self._operations
        ]
        handlers: Any = {HTTPException: _refusal, Exception: _failure}
        return Starlette(routes=routes, exception_handlers=handlers, lifespan=self._lifespan)

    @asynccontextmanager
    async def _lifespan(self, _: Starlette) -> AsyncIterator[None]:
        gc.freeze()  # A full collection would otherwise walk all of torch, in the middle of some request.
        for models in self._models:
            models.start()
        watching = asyncio.gather(*map(self._watch, self._models), self._posting.watch())
        yield
        watching.cancel()
        with suppress(asyncio.CancelledError):
            await watching
        if self._store is not None:
            self._store.close()

    async def _watch(self, models: Models) -> None:
        outcome = None
        while True:
            await asyncio.sleep(self._settings.poll_seconds)
            if outcome:
                gc.collect()  # The tracebacks of refused requests may be all that holds the last model.
            outcome = await asyncio.to_thread(models.refresh)
            with suppress(OSError):  # The scratch folder may be full or gone, which must not end the watch.
                self._metrics.flush()
                if outcome:
                    self._metrics.reloads.labels(outcome).inc()

    def _guarded(self, endpoint: Endpoint) -> Endpoint:
        token = self._token
        if token is None:
            return endpoint

        async def guarded(request: Request) -> Response:
            scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() == "bearer" and hmac.compare_digest(
                credentials.strip().encode("latin-1"), token
            ):
                return await endpoint(request)
            self._metrics.count_request(401, 0)
            raise HTTPException(
                401, "send the header Authorization: Bearer TOKEN", {"WWW-Authenticate": "Bearer"}
            )

        return guarded

    def _within_limits(self, answer: Answer, *, scores: bool = True) -> Endpoint:
        """The `answer` to a request's body, if that is within the limits and there is room for it."""

        async def endpoint(request: Request) -> Response:
            started, status, body = time.perf_counter(), 500, bytearray()
            self._requests_in_flight += 1
            try:
                await self._receive(request, body)
                response, status = await _as_refusals(answer(request, bytes(body))), 200
            except HTTPException as refusal:
                response, status = _refusal(request, refusal), refusal.status_code
            finally:
                self._requests_in_flight -= 1
                self._bytes_in_flight -= len(body)
                if scores:
                    self._metrics.count_request(status, time.perf_counter() - started)
            return response

        return endpoint

    async def _receive(self, request: Request, body: bytearray) -> None:
        self._check_room(int(request.headers.get("content-length", 0)))
        if request.headers.get("content-encoding", "identity") != "identity":
            raise HTTPException(415, "send the body without compression")
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    self._bytes_in_flight += len(chunk)
                    self._check_room(len(body))
        except (TimeoutError, ClientDisconnect):
            raise HTTPException(408, f"the whole body did not arrive within {BODY_SECONDS} s") from None

    def _check_room(self, body_bytes: int) -> None:
        most = self._settings.max_body_bytes
        if body_bytes > most:
            raise HTTPException(413, f"the body has more than {most:,} bytes (max_body_bytes)")
        if (
            self._requests_in_flight > self._settings.max_queue
            or self._bytes_in_flight > LARGEST_BODIES_IN_FLIGHT * most
        ):
            raise HTTPException(503, "the queue is full; try again", {"Retry-After": "1"})

    async def _predict(self, _: Request, body: bytes) -> plain.PredictResponse:
        job = plain.read_request(body, self._ranker(), self._settings.max_rows)
        return plain.write_response(job, await self._score(job))

    async def _recommend(self, _: Request, body: bytes) -> RecommendResponse:
        if not self._models[-1].retrieves:
            raise HTTPException(409, "the server has no retriever; start it with retriever=RUN")
        request, model, retriever = (
            plain.decode(body, RecommendRequest),
            self._models[0].current,
            self._models[-1].current,
        )
        is_ranked = len(self._models) > 1
        items, scores = recommending.retrieve(request, retriever, self._settings, is_ranked=is_ranked)
        if is_ranked and items:
            job = recommending.as_job(request, items, model, retriever, len(body))
            blended, order = plain.rank(job, await self._score(job))
            items, scores = [items[at] for at in order], blended[order].tolist()
        mark = model.predictor.synthetic_mark
        return RecommendResponse(items, scores, model.id, retriever.id if is_ranked else None, **mark)

    async def _infer(self, request: Request, body: bytes) -> Response:
        model, length = self._model_for(request), request.headers.get(JSON_LENGTH_HEADER)
        job, decoded = open_inference.read_request(body, length, model, self._settings.max_rows)
        text, binary = open_inference.write_response(decoded, model, await self._score(job))
        if not binary:
            return _json(text)
        return Response(text + binary, 200, {JSON_LENGTH_HEADER: str(len(text))}, "application/octet-stream")

    async def _score(self, job: Job) -> dict[str, np.ndarray]:
        predictions = (await self._batcher.submit(job)).reshape(job.rows, -1)
        if not np.isfinite(predictions).all():  # JSON has no such numbers.
            row = np.isfinite(predictions).all(1).argmin() + 1
            raise DataError(f"row {row}: the model gives no finite score for these values")
        return dict(zip(job.model.predictor.names, predictions.T, strict=True))

    def _ranker(self) -> Served:
        if self._models[0].retrieves:
            raise HTTPException(409, "run is a retriever, which scores no given rows; use /recommend")
        return self._models[0].current

    def _model_for(self, request: Request) -> Served:
        model = self._ranker()
        if request.path_params.get("version", model.id) != model.id:
            raise HTTPException(404, f"that version is not served; the model is now {model.id}")
        return model

    async def _model_is_ready(self, request: Request) -> Response:
        self._model_for(request)
        return _json({"name": MODEL_NAME, "ready": True})

    async def _describe_model(self, request: Request) -> Response:
        return _json(open_inference.describe(self._model_for(request)))

    async def _describe_server(self, _: Request) -> Response:
        return _json({"name": "recsys", "version": version("recsys"), "extensions": ["binary_tensor_data"]})

    async def _describe_routes(self, _: Request) -> Response:
        return _json(describe_routes(self._operations, has_token=self._token is not None))

    async def _show_metrics(self, _: Request) -> Response:
        return Response(self._metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)


async def _as_refusals(answering: Awaitable[Response | msgspec.Struct]) -> Response:
    try:
        return answer if isinstance(answer := await answering, Response) else _json(answer)
    except StateError as error:
        raise HTTPException(503, str(error), {"Retry-After": "1"}) from None
    except (DataError, UnicodeDecodeError, msgspec.DecodeError) as error:
        raise HTTPException(400, str(error)[:1000]) from None
    except RecursionError:
        raise HTTPException(400, "the JSON is nested too deeply") from None


def _json(content: Any, status: int = 200, headers: Any = None) -> Response:
    body = content if isinstance(content, bytes) else msgspec.json.encode(content)
    return Response(body, status, headers, "application/json")


def _constant_endpoint(**content: bool) -> Endpoint:
    async def answer(_: Request) -> Response:
        return _json(content)

    return answer


def _refusal(_: Request, error: HTTPException) -> Response:
    return _json({"error": error.detail}, error.status_code, error.headers)


def _failure(_: Request, __: Exception) -> Response:
    return _json({"error": "the server failed; its log says why"}, 500)
