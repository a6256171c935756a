"""How the service refuses a request, and how the SDK's errors become replies."""

from dataclasses import asdict
from http import HTTPStatus

from fcil_edge.service.schemas import Failure
from fcil_edge.teaching.results import ChangeError, LearnError
from fcil_proto import errors

STATUS_OF_CODE = {
    "bad_input": HTTPStatus.BAD_REQUEST,
    "bad_token": HTTPStatus.UNAUTHORIZED,
    "bad_host": HTTPStatus.FORBIDDEN,
    "bad_origin": HTTPStatus.FORBIDDEN,
    "not_found": HTTPStatus.NOT_FOUND,
    "wrong_method": HTTPStatus.METHOD_NOT_ALLOWED,
    "too_slow": HTTPStatus.REQUEST_TIMEOUT,
    "no_classes": HTTPStatus.CONFLICT,
    "too_large": HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    "bad_image": HTTPStatus.UNPROCESSABLE_ENTITY,
    "internal": HTTPStatus.INTERNAL_SERVER_ERROR,
    "sync_failed": HTTPStatus.BAD_GATEWAY,
    "bad_extractor": HTTPStatus.SERVICE_UNAVAILABLE,
    "bad_state": HTTPStatus.SERVICE_UNAVAILABLE,
    "busy": HTTPStatus.SERVICE_UNAVAILABLE,
    "sync_timeout": HTTPStatus.GATEWAY_TIMEOUT,
}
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
    """The service itself refuses. `code` is a key of `STATUS_OF_CODE`."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def failure_of(error: errors.FcilError) -> Failure:
    if isinstance(error, RequestError):
        return Failure(error.code, str(error))
    code = next(_CODE_OF_ERROR[kind] for kind in type(error).__mro__ if kind in _CODE_OF_ERROR)
    result = asdict(error.result) if isinstance(error, LearnError | ChangeError) else None
    return Failure(code, str(error), result)
