"""The OpenAPI description of the routes, from the very types that their bodies are read with."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec


class Error(msgspec.Struct):
    error: str


@dataclass(frozen=True)
class Operation:
    """One with a `request` is a POST."""

    path: str
    endpoint: Callable[..., Any]
    summary: str
    request: type | None = None
    response: type | None = None
    media_type: str = "application/json"
    needs_token: bool = True
    headers: tuple[str, ...] = ()

    @property
    def method(self) -> str:
        return "GET" if self.request is None else "POST"


def describe_routes(operations: Sequence[Operation], *, has_token: bool) -> dict[str, Any]:
    types = list(
        {Error: None}
        | {kind: None for operation in operations for kind in (operation.request, operation.response) if kind}
    )
    references, schemas = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")

    def content(kind: type | None, media_type: str = "application/json") -> dict[str, Any]:
        return {"content": {media_type: {"schema": references[types.index(kind)]} if kind else {}}}

    paths = {}
    for operation in operations:
        described: dict[str, Any] = {
            "summary": operation.summary,
            "responses": {
                "200": {"description": "The answer", **content(operation.response, operation.media_type)},
                "default": {"description": "A refusal", **content(Error)},
            },
        }
        if operation.request is not None:
            described["requestBody"] = {"required": True, **content(operation.request)}
        places = dict.fromkeys(re.findall(r"{(\w+)", operation.path), "path") | dict.fromkeys(
            operation.headers, "header"
        )
        if places:
            described["parameters"] = [
                {"name": name, "in": place, "required": place == "path", "schema": {"type": "string"}}
                for name, place in places.items()
            ]
        if has_token and operation.needs_token:
            described["security"] = [{"token": []}]
        paths[operation.path] = {operation.method.lower(): described}
    return {
        "openapi": "3.1.0",
        "info": {"title": "recsys", "version": "1"},  # Of the routes, not of the package.
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }
