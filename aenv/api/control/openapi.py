"""The OpenAPI document, generated from the declared operations."""

from collections import defaultdict
from collections.abc import Sequence
from http import HTTPStatus
from importlib.metadata import version
from inspect import getdoc
from typing import Any

from pydantic import TypeAdapter
from typing_extensions import TypedDict

from aenv.api.auth import CONTENT_PREFIX
from aenv.api.control.access import LINK, OPEN
from aenv.api.control.operations import Operation
from aenv.api.control.replies import Error

Json = dict[str, Any]

_BINARY = {"type": "string", "format": "binary"}


class ContentError(TypedDict):
    code: str
    message: str


def describe(operations: Sequence[Operation]) -> Json:
    schemas: Json = {}

    def schema_of(adapter: TypeAdapter[Any]) -> Json:
        schema = adapter.json_schema(ref_template="#/components/schemas/{model}")
        schemas.update(schema.pop("$defs", {}))
        return schema

    def json_content(adapter: TypeAdapter[Any]) -> Json:
        return {"content": {"application/json": {"schema": schema_of(adapter)}}}

    schemas["Error"] = schema_of(TypeAdapter(Error))
    error = {"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}}
    paths: dict[str, Json] = defaultdict(dict)
    for op in operations:
        content = json_content(op.output) if op.output else {}
        for media_type in op.media_types:
            content.setdefault("content", {}).setdefault(media_type, {})
        replies: Json = {
            str(n): {"description": HTTPStatus(n).phrase, **content} for n in op.statuses
        }
        replies["default"] = {"description": "An error", "content": error}
        scheme = "uploadLink" if op.access is LINK else "apiKey"
        entry: Json = {
            "summary": getdoc(op.handler),
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in op.path_parameters
            ],
            "responses": replies,
            "security": [] if op.access is OPEN else [{scheme: []}],
            "x-access": op.access.name.lower(),
        }
        if op.accepts:
            entry["requestBody"] = {"content": {kind: {"schema": _BINARY} for kind in op.accepts}}
        if op.path.startswith(CONTENT_PREFIX):
            entry["security"].append({"volumeToken": []})
            replies["default"]["content"] = json_content(TypeAdapter(ContentError))["content"]
        for part, model in op.inputs.items():
            if part == "body":
                entry["requestBody"] = json_content(TypeAdapter(model))
            else:
                place = "query" if part == "query" else "header"
                entry["parameters"] += _parameters(place, schema_of(TypeAdapter(model)))
        paths[op.path][op.method.lower()] = entry
    return {
        "openapi": "3.1.0",
        "info": {"title": "aenv", "version": version("aenv")},
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {
                "apiKey": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
                "uploadLink": {"type": "apiKey", "in": "query", "name": "signature"},
                "volumeToken": {"type": "http", "scheme": "bearer"},
            },
        },
    }


def _parameters(place: str, model: Json) -> list[Json]:
    def never_null(schema: Json) -> Json:
        choices: list[Json] = schema.get("anyOf", [schema])
        return next(each for each in choices if each.get("type") != "null")

    required = model.get("required", ())
    return [
        {"name": name, "in": place, "required": name in required, "schema": never_null(schema)}
        for name, schema in model["properties"].items()
    ]
