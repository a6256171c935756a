"""The service's routes, and what happens to every request on its way in and out."""

import asyncio
import contextlib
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
from fcil_edge.service.bodies import BodyMemory
from fcil_edge.service.connections import IdleClosingSocket
from fcil_edge.service.failures import failure_of
from fcil_edge.service.operations import OPERATIONS, Operation, ServiceCall
from fcil_edge.service.reading import RequestReader
from fcil_edge.service.replies import failure_reply, file_reply, json_reply
from fcil_edge.service.schemas import Failure
from fcil_proto.errors import FcilError

_log = logging.getLogger("fcil_edge")
_HEALTH_PATH = "/healthz"
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}


def make_app(device: Device, access: Access, listener: IdleClosingSocket) -> web.Application:
    public = _page_files() | {
        "/openapi.json": ("application/json", msgspec.json.encode(openapi.describe())),
        _HEALTH_PATH: ("text/plain", b"ok\n"),
    }
    app = web.Application(middlewares=[_as_replies, _guard(access, listener, frozenset(public))])
    for path, (media_type, content) in public.items():
        app.router.add_get(path, _fixed_handler(media_type, content))
    calls = AsyncDevice(device)
    for operation in OPERATIONS:
        handler = _operation_handler(operation, calls, access)
        app.router.add_route(operation.method, operation.path, handler)
    return app


def _page_files() -> dict[str, tuple[str, bytes]]:
    """Read the page's files once, so that no request's path is ever looked up on the disk."""
    return {
        "/" + file.name.removesuffix("index.html"): (_MEDIA_TYPES[suffix], file.read_bytes())
        for file in files(__package__).joinpath("page").iterdir()
        if (suffix := PurePath(file.name).suffix) in _MEDIA_TYPES
    }


def _fixed_handler(media_type: str, content: bytes) -> Handler:
    async def handle(_: web.Request) -> web.Response:
        return file_reply(media_type, content)

    return handle


def _operation_handler(operation: Operation, device: AsyncDevice, access: Access) -> Handler:
    # Each operation has its own turns, so that a long `learn` never holds up a prediction.
    turns = asyncio.Semaphore(limits.CALLS_AT_ONCE)
    memory = BodyMemory(limits.BODIES_IN_MEMORY * operation.body.most_bytes)

    async def handle(request: web.Request) -> web.Response:
        with contextlib.closing(RequestReader(request, operation.body, memory)) as reader:
            await reader.read()  # Before its turn, so that a slow sender holds up nobody.
            async with turns:
                call = ServiceCall(
                    device, request, access, reader.options(operation.options), reader.images
                )
                return json_reply(await operation.run(call))

    return handle


def _guard(access: Access, listener: IdleClosingSocket, public_paths: frozenset[str]) -> Middleware:
    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        # A container's probe may use any name for it, and learns nothing.
        if request.path != _HEALTH_PATH:
            access.check_host(request.headers)
        # The page's own files load from any origin, so that the page can say what is wrong.
        if request.path in public_paths:
            return await handler(request)
        access.check_origin(request.headers)
        access.check_token(request.headers)
        with listener.in_use(request):
            return await handler(request)

    return check


@web.middleware
async def _as_replies(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Run the handler, and turn every failure into a JSON reply."""
    try:
        return await handler(request)
    except FcilError as error:
        return failure_reply(failure_of(error))
    except web.HTTPNotFound:
        return failure_reply(
            Failure("not_found", "There is no such path. /openapi.json lists them.")
        )
    except web.HTTPMethodNotAllowed as error:
        reply = failure_reply(Failure("wrong_method", f"Use {min(error.allowed_methods)} here."))
        reply.headers["Allow"] = error.headers["Allow"]
        return reply
    except Exception:
        _log.exception("A request for %r failed.", request.path)
        return failure_reply(Failure("internal", "The service failed. Its log has the cause."))
