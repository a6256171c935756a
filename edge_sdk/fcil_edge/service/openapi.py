"""The OpenAPI description, made from the operations that the service really has."""

from collections import defaultdict
from importlib.metadata import version
from typing import Any

import msgspec

from fcil_edge.service import limits
from fcil_edge.service.credentials import TOKEN_FILE
from fcil_edge.service.failures import FAILURES
from fcil_edge.service.operations import OPERATIONS, Operation
from fcil_edge.service.reading import IMAGE_FIELD, Body
from fcil_edge.service.schemas import Failure

_Json = dict[str, Any]
_FILE = {"type": "string", "format": "binary"}
_INTRODUCTION = (
    "Teach one device of a fleet, and have it name images or vectors. Every call but the health "
    "check needs the header `Authorization: Bearer TOKEN`. `/openapi.json` describes the API in "
    "OpenAPI 3.1.\n\n"
    "Options go in the query, the form or the JSON object. Repeat a field to make a list, and "
    "percent-encode a query that is not plain ASCII. An unknown option is refused. An image is a "
    f"file's own bytes, not base64, as the body or in the form's field `{IMAGE_FIELD}`. To correct "
    "or unlearn one, send the very bytes that were learned."
)
_HEALTH = {
    "operationId": "health",
    "summary": "Whether the service answers. It does not depend on the fleet.",
    "security": [],
    "responses": {"200": {"description": "It does.", "content": {"text/plain": {}}}},
}


def describe() -> _Json:
    """Return the service's description as an OpenAPI 3.1 document."""
    types = {Failure, *(kind for item in OPERATIONS for kind in (item.options, item.reply))}
    _, schemas = msgspec.json.schema_components(
        sorted(types, key=lambda kind: kind.__name__), ref_template="#/components/schemas/{name}"
    )
    paths = {item.path: {item.method.lower(): _operation(item, schemas)} for item in OPERATIONS}
    token = {
        "type": "http",
        "scheme": "bearer",
        "description": f"What the file {TOKEN_FILE} in the device's state folder holds.",
    }
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "fcil device",
            "version": version("fcil"),
            "description": _INTRODUCTION,
        },
        "servers": [
            {"url": "."}
        ],  # Relative to this document, which a proxy may serve under a path.
        "security": [{"token": []}],
        "paths": paths | {"/healthz": {"get": _HEALTH}},
        "components": {
            "schemas": schemas,
            "responses": {"Failure": _json_of(Failure) | {"description": _failure_codes()}},
            "securitySchemes": {"token": token},
        },
    }


def _operation(operation: Operation, schemas: _Json) -> _Json:
    entry: _Json = {
        "operationId": operation.name,
        "summary": operation.summary,
        "responses": {
            "200": _json_of(operation.reply) | {"description": "It was done."},
            "default": {"$ref": "#/components/responses/Failure"},
        },
    }
    options = schemas[operation.options.__name__]
    if operation.body is Body.JSON:
        entry["requestBody"] = _json_of(operation.options) | {"required": bool(options["required"])}
        return entry
    if operation.body is not Body.NOTHING:
        entry["requestBody"] = _images(operation.body)
    entry["parameters"] = [
        {"name": name, "in": "query", "required": name in options["required"], "schema": schema}
        for name, schema in options["properties"].items()
    ]
    return entry


def _json_of(kind: type) -> _Json:
    schema = {"$ref": f"#/components/schemas/{kind.__name__}"}
    return {"content": {"application/json": {"schema": schema}}}


def _images(body: Body) -> _Json:
    files = {"type": "array", "items": _FILE, "minItems": 1, "maxItems": limits.IMAGES}
    form = {
        "type": "object",
        "required": [IMAGE_FIELD],
        "properties": {IMAGE_FIELD: files if body is Body.IMAGES else _FILE},
    }
    return {
        "required": True,
        "description": (
            f"One image file, or a form, of at most {limits.UPLOAD_BYTES >> 20} MiB. A form may "
            "also hold the parameters."
        ),
        "content": {
            "application/octet-stream": {"schema": _FILE},
            "multipart/form-data": {"schema": form},
        },
    }


def _failure_codes() -> str:
    codes = defaultdict(list)
    for code, (status, _) in FAILURES.items():
        codes[status.value].append(f"`{code}`")
    listed = "; ".join(f"{status} {' or '.join(own)}" for status, own in codes.items())
    return f"It failed. The status and `error` are: {listed}."
