"""The page of the HTTP API, from the service's own OpenAPI document."""

import griffe
from markdown_text import table

from fcil_edge.service import limits
from fcil_edge.service.failures import FAILURES
from fcil_edge.service.openapi import describe


def operations():
    document = describe()
    schemas = document["components"]["schemas"]
    yield "# HTTP API"
    yield "`fcil-edge serve` has this API. [The guide](../guides/service.md) gives examples."
    yield document["info"]["description"]
    yield "Options and replies mean what they do in [the Python API](python.md)."
    yield "## Operations"
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            yield f"### `{method.upper()} {path}`"
            yield operation["summary"]
            yield "\n".join(f"- {line}" for line in _facts(operation, schemas))
    yield "## Errors"
    yield 'A failure is `{"error": CODE, "message": TEXT}`. A partial success also has `result`.'
    failures = ((str(status.value), f"`{code}`", why) for code, (status, why) in FAILURES.items())
    yield table(["Status", "Code", "Cause"], failures)
    yield "## Limits"
    described = griffe.load(limits.__name__).attributes.values()
    rows = (
        (item.docstring.value, f"{getattr(limits, item.name):,}")
        for item in described
        if item.docstring and item.is_public
    )
    yield table(["Limit", "Value"], rows)


def _facts(operation, schemas):
    body = operation.get("requestBody", {})
    options = [(item["name"], item["required"]) for item in operation.get("parameters", [])]
    if schema := _json_schema(body, schemas):
        yield "Body: a JSON object of the options."
        options = [(name, name in schema["required"]) for name in schema["properties"]]
    elif body:
        yield f"Body: {body['description']}"
    if options:
        names = (f"`{name}`" + (" (required)" if required else "") for name, required in options)
        yield f"Options: {', '.join(names)}."
    if fields := _json_schema(operation["responses"]["200"], schemas).get("properties"):
        yield f"Reply: {', '.join(f'`{name}`' for name in fields)}."


def _json_schema(holder, schemas):
    content = holder.get("content", {}).get("application/json")
    return schemas[content["schema"]["$ref"].rpartition("/")[2]] if content else {}
