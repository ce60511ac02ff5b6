"""The OpenAPI description of the routes, from the very types that their bodies are read with."""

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

    @property
    def method(self) -> str:
        return "GET" if self.request is None else "POST"


def describe_routes(operations: Sequence[Operation], *, has_token: bool) -> dict[str, Any]:
    types = list(
        {Error: None} | {kind: None for own in operations for kind in (own.request, own.response) if kind}
    )
    references, schemas = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")

    def content(kind: type | None, media_type: str = "application/json") -> dict[str, Any]:
        return {"content": {media_type: {"schema": references[types.index(kind)]} if kind else {}}}

    paths = {}
    for own in operations:
        described: dict[str, Any] = {
            "summary": own.summary,
            "responses": {
                "200": {"description": "The answer", **content(own.response, own.media_type)},
                "default": {"description": "A refusal", **content(Error)},
            },
        }
        if own.request is not None:
            described["requestBody"] = {"required": True, **content(own.request)}
        if "{version}" in own.path:
            described["parameters"] = [
                {"name": "version", "in": "path", "required": True, "schema": {"type": "string"}}
            ]
        if has_token and own.needs_token:
            described["security"] = [{"token": []}]
        paths[own.path] = {own.method.lower(): described}
    return {
        "openapi": "3.1.0",
        "info": {"title": "recsys", "version": "1"},  # Of the routes, not of the package.
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }
