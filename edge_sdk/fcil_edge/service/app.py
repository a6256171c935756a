"""The service's routes, and what happens to every request on its way in and out."""

import asyncio
import logging
from importlib.resources import files
from pathlib import PurePath

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from fcil_edge.async_device import AsyncDevice
from fcil_edge.device import Device
from fcil_edge.service import limits, openapi
from fcil_edge.service.access import Access
from fcil_edge.service.failures import STATUS_OF_CODE, failure_of
from fcil_edge.service.operations import OPERATIONS, Call, Operation
from fcil_edge.service.reading import read_request
from fcil_edge.service.schemas import Failure
from fcil_proto.errors import FcilError

_log = logging.getLogger("fcil_edge")
_HEALTH_PATH = "/healthz"
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data: blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cache-Control": "no-store",
    "Server": "fcil",
    "X-Content-Type-Options": "nosniff",
}


def make_app(device: Device, access: Access) -> web.Application:
    public = _page_files() | {
        "/openapi.json": ("application/json", msgspec.json.encode(openapi.describe())),
        _HEALTH_PATH: ("text/plain", b"ok\n"),
    }
    app = web.Application(middlewares=[_as_replies, _guard(access, frozenset(public))])
    for path, (media_type, content) in public.items():
        app.router.add_get(path, _fixed_handler(media_type, content))
    calls = AsyncDevice(device)
    for operation in OPERATIONS:
        handler = _operation_handler(operation, calls, access)
        app.router.add_route(operation.method, operation.path, handler)
    return app


def _page_files() -> dict[str, tuple[str, bytes]]:
    """Read once, so that no request's path is ever looked up on the disk."""
    return {
        "/" + file.name.removesuffix("index.html"): (_MEDIA_TYPES[suffix], file.read_bytes())
        for file in files(__package__).joinpath("page").iterdir()
        if (suffix := PurePath(file.name).suffix) in _MEDIA_TYPES
    }


def _fixed_handler(media_type: str, content: bytes) -> Handler:
    async def handle(_: web.Request) -> web.Response:
        return web.Response(body=content, content_type=media_type, charset="utf-8")

    return handle


def _operation_handler(operation: Operation, device: AsyncDevice, access: Access) -> Handler:
    # Each operation has its own turns, so that a long `learn` never holds up a prediction.
    turns = asyncio.Semaphore(limits.CALLS_AT_ONCE)

    async def handle(request: web.Request) -> web.Response:
        async with turns:
            options, images = await read_request(request, operation.body, operation.options)
            return _json(await operation.run(Call(device, request, access, options, images)))

    return handle


def _guard(access: Access, public_paths: frozenset[str]) -> Middleware:
    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        # A container's probe may use any name for it, and learns nothing.
        if request.path != _HEALTH_PATH:
            access.check_site(request.headers)
        if request.path not in public_paths:
            access.check_token(request.headers)
        return await handler(request)

    return check


@web.middleware
async def _as_replies(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Every failure becomes a JSON reply, and every reply gets the same protective headers."""
    try:
        reply = await handler(request)
    except FcilError as error:
        reply = _failure(failure_of(error))
    except web.HTTPNotFound:
        reply = _failure(Failure("not_found", "There is no such path. /openapi.json lists them."))
    except web.HTTPMethodNotAllowed as error:
        reply = _failure(Failure("wrong_method", f"Use {min(error.allowed_methods)} here."))
        reply.headers["Allow"] = error.headers["Allow"]
    except Exception:
        _log.exception("A request for %r failed.", request.path)
        reply = _failure(Failure("internal", "The service failed. Its log has the cause."))
    reply.headers.update(_HEADERS)
    return reply


def _json(content: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(content) + b"\n", content_type="application/json")


def _failure(failure: Failure) -> web.Response:
    reply = _json(failure)
    reply.set_status(STATUS_OF_CODE[failure.error])
    if failure.error == "bad_token":
        reply.headers["WWW-Authenticate"] = "Bearer"
    return reply
