"""Replies, each with the same protective headers."""

import msgspec
from aiohttp import web

from fcil_edge.service.failures import FAILURES
from fcil_edge.service.schemas import Failure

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


def file_reply(media_type: str, content: bytes) -> web.Response:
    return web.Response(body=content, content_type=media_type, charset="utf-8", headers=_HEADERS)


def json_reply(content: object) -> web.Response:
    body = msgspec.json.encode(content) + b"\n"
    return web.Response(body=body, content_type="application/json", headers=_HEADERS)


def failure_reply(failure: Failure) -> web.Response:
    reply = json_reply(failure)
    status, _ = FAILURES[failure.error]
    reply.set_status(status)
    if failure.error == "bad_token":
        reply.headers["WWW-Authenticate"] = "Bearer"
    return reply
