"""How the service refuses a request, and how the SDK's errors become replies."""

from dataclasses import asdict
from http import HTTPStatus

from fcil_edge.service.schemas import Failure
from fcil_edge.teaching.results import ChangeError, LearnError
from fcil_proto import errors

FAILURES = {
    "bad_input": (HTTPStatus.BAD_REQUEST, "An option, the form or the vectors cannot be used."),
    "bad_token": (HTTPStatus.UNAUTHORIZED, "The token is missing or wrong."),
    "bad_host": (HTTPStatus.FORBIDDEN, "`Host` is not one of the service's names."),
    "bad_origin": (HTTPStatus.FORBIDDEN, "The caller is another site's page."),
    "not_found": (HTTPStatus.NOT_FOUND, "There is no such operation."),
    "wrong_method": (HTTPStatus.METHOD_NOT_ALLOWED, "The operation takes another method."),
    "too_slow": (HTTPStatus.REQUEST_TIMEOUT, "The body took too long to arrive."),
    "no_classes": (HTTPStatus.CONFLICT, "The device has nothing to predict yet."),
    "too_large": (HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "The request is over a limit."),
    "bad_image": (
        HTTPStatus.UNPROCESSABLE_ENTITY,
        "An image is unreadable, or is known as another class. The others were used.",
    ),
    "internal": (HTTPStatus.INTERNAL_SERVER_ERROR, "A bug, which the service's stderr describes."),
    "sync_failed": (
        HTTPStatus.BAD_GATEWAY,
        "The fleet refused, or is out of reach. Nothing is lost.",
    ),
    "bad_extractor": (
        HTTPStatus.SERVICE_UNAVAILABLE,
        "The extractor does not work here, or an extra is missing.",
    ),
    "bad_state": (HTTPStatus.SERVICE_UNAVAILABLE, "The disk is full or damaged."),
    "busy": (HTTPStatus.SERVICE_UNAVAILABLE, "Too many calls are under way. Nothing was changed."),
    "sync_timeout": (
        HTTPStatus.GATEWAY_TIMEOUT,
        "The sync ran out of time, or the extractor took over 30 s to download.",
    ),
}
"""For each code of a failure, its HTTP status and its cause."""
_CODE_OF_ERROR: dict[type, str] = {
    errors.FcilError: "bad_input",
    errors.ImageError: "bad_image",
    errors.NoClassesError: "no_classes",
    errors.ExtractorError: "bad_extractor",
    errors.MissingExtraError: "bad_extractor",
    errors.StateError: "bad_state",
    errors.ProtocolError: "sync_failed",
    errors.SyncError: "sync_failed",
    errors.SyncTimeoutError: "sync_timeout",
}


class RequestError(errors.InputError):
    """A refusal by the service itself. `code` is a key of `FAILURES`."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def failure_of(error: errors.FcilError) -> Failure:
    if isinstance(error, RequestError):
        return Failure(error.code, str(error))
    code = next(_CODE_OF_ERROR[kind] for kind in type(error).__mro__ if kind in _CODE_OF_ERROR)
    result = asdict(error.result) if isinstance(error, LearnError | ChangeError) else None
    return Failure(code, str(error), result)
