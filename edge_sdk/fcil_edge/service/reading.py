"""Reading a request's options and images, within the limits and into memory alone.

`request.post()` is never used, since it writes each uploaded file to a temporary one.
"""

import asyncio
import enum
import io
import re
from collections import defaultdict
from collections.abc import Iterable
from email.message import Message
from email.utils import collapse_rfc2231_value
from typing import Any, TypeVar
from urllib.parse import parse_qsl

import msgspec
from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from fcil_edge.service import limits
from fcil_edge.service.bodies import BodyMemory
from fcil_edge.service.failures import RequestError
from fcil_edge.service.schemas import CallOptions
from fcil_proto.commands.display import printable
from fcil_proto.errors import InputError

IMAGE_FIELD = "image"
_CHUNK_BYTES = 2**16
_DISPOSITION = "Content-Disposition"
_SEND_BYTES = (
    "Send a file's own bytes, not base64 or JSON, as the body or as the form's field "
    f"`{IMAGE_FIELD}`."
)
_BASE64_IMAGE = re.compile(rb"base64(?:,|%2C)|(?:[/_]|%2F)9j(?:[/_]|%2F)|iVBORw0K|R0lGOD|UklGR")
"""A data URL, or the start of a JPEG, PNG, GIF or WebP file in base64."""
_O = TypeVar("_O", bound=CallOptions)


class Body(enum.Enum):
    """What an operation's body holds."""

    NOTHING = enum.auto()
    JSON = enum.auto()
    ONE_IMAGE = enum.auto()
    IMAGES = enum.auto()

    @property
    def most_bytes(self) -> int:
        return limits.JSON_BYTES if self is Body.JSON else limits.UPLOAD_BYTES


class Upload(io.BytesIO):
    """An image's bytes. The SDK reads them from here, and uses `name` in messages alone."""

    def __init__(self, content: bytes, name: str) -> None:
        super().__init__(content)
        self.name = name


class RequestReader:
    """A reader of one request.

    Options come from the query and from the body, which is a form or a JSON object.
    """

    def __init__(self, request: web.Request, body: Body, memory: BodyMemory) -> None:
        self._request, self._body, self._memory = request, body, memory
        self._fields = _query_fields(request)
        """Options as text, from the query and from a form."""
        self._json = b""
        self._deadline = asyncio.timeout(limits.BODY_SECONDS)
        self.images: list[Upload] = []

    async def read(self) -> None:
        try:
            async with self._deadline:
                await self._read_body()
        except TimeoutError:
            message = f"The body did not arrive within {limits.BODY_SECONDS} s."
            raise RequestError("too_slow", message) from None
        except (ConnectionError, HttpProcessingError, web.RequestPayloadError):
            raise InputError("The body is cut short or malformed. Send it again.") from None

    def options(self, kind: type[_O]) -> _O:
        fields, values = _by_name(self._fields), _json_object(self._json)
        if twice := fields.keys() & values.keys():
            raise InputError(f"{min(twice)!r} is both in the query and in the body. Give it once.")
        try:
            return msgspec.convert(fields | values, kind, strict=False)
        except (msgspec.ValidationError, UnicodeEncodeError) as error:
            known = ", ".join(kind.__struct_fields__) or "none"
            raise InputError(f"{str(error)[:200]}. The options are: {known}.") from None

    def close(self) -> None:
        self._memory.free(self)

    async def _read_body(self) -> None:
        request = self._request
        if self._body is Body.NOTHING:
            return
        if request.headers.get("Content-Encoding", "identity") != "identity":
            raise InputError("Send the body as it is, with no Content-Encoding.")
        await self._admit_more()
        if self._body is Body.JSON:
            self._json = await self._whole_body()
            return
        if request.content_type == "multipart/form-data":
            await self._read_form()
        elif request.content_type == "application/json":
            raise InputError(f"{_SEND_BYTES} Vectors go to {request.path}-features.")
        elif image := await self._whole_body():
            self._add_image(image, "the image")
        if not self.images:
            raise InputError(f"There is no image. {_SEND_BYTES}")
        if self._body is Body.ONE_IMAGE and len(self.images) > 1:
            raise InputError(f"Send one image at a time, not {len(self.images)}.")

    async def _admit_more(self) -> None:
        """Check the size that the body claims and the size so far, and wait for memory."""
        arrived, most = self._request.content.total_bytes, self._body.most_bytes
        if max(self._request.content_length or 0, arrived) > most:
            message = f"The body is larger than {most >> 20} MiB. Send less in each request."
            raise RequestError("too_large", message)
        # The wait is not the sender's doing, so its clock stops.
        loop = asyncio.get_running_loop()
        left = (self._deadline.when() or 0) - loop.time()
        self._deadline.reschedule(None)
        await self._memory.hold(self, arrived)
        self._deadline.reschedule(loop.time() + left)

    async def _whole_body(self) -> bytes:
        content = io.BytesIO()
        while chunk := await self._request.content.readany():
            content.write(chunk)
            await self._admit_more()
        return content.getvalue()

    async def _read_form(self) -> None:
        try:
            async for part in await self._request.multipart():
                if not isinstance(part, BodyPartReader):
                    raise InputError("A form's part may not have parts of its own.")
                content = io.BytesIO()
                while not part.at_eof():
                    content.write(await part.read_chunk(_CHUNK_BYTES))
                    await self._admit_more()
                self._add_part(*_names_of(part), content.getvalue())
        except InputError:
            raise
        except (ValueError, RuntimeError, AssertionError) as error:  # aiohttp raises all three.
            raise InputError(f"The form is malformed: {str(error)[:200]!r}.") from None

    def _add_part(self, name: str, filename: str | None, data: bytes) -> None:
        if name == IMAGE_FIELD:
            self._add_image(data, printable((filename or f"image {len(self.images)}")[:200]))
        elif filename:
            raise InputError(f"A file goes in the field `{IMAGE_FIELD}`, not in {name[:200]!r}.")
        else:
            self._fields.append((name, _field_text(name, data)))
        parts = len(self.images) + len(self._fields)
        if len(self.images) > limits.IMAGES or parts > limits.FORM_PARTS:
            message = f"A form has at most {limits.IMAGES} images, and {limits.FORM_PARTS} parts."
            raise RequestError("too_large", message)

    def _add_image(self, data: bytes, name: str) -> None:
        if (start := data[:200]).isascii() and _BASE64_IMAGE.search(start):
            raise InputError(f"{name!r} is base64 text, or a data URL. Decode it. {_SEND_BYTES}")
        self.images.append(Upload(data, name))


def _query_fields(request: web.Request) -> list[tuple[str, str]]:
    """Return the query's fields.

    `request.query` would let a label in another encoding through, garbled.
    """
    try:
        return parse_qsl(request.rel_url.raw_query_string, keep_blank_values=True, errors="strict")
    except UnicodeDecodeError:
        raise InputError("The query must be UTF-8 text, percent-encoded.") from None


def _json_object(data: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(data or b"{}", type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"The body must be a JSON object. {error}.") from None


def _names_of(part: BodyPartReader) -> tuple[str, str | None]:
    """Return a form part's field name and file name.

    aiohttp loses both if one has a `;` or a quote.
    """
    headers = Message()
    headers[_DISPOSITION] = printable(part.headers.get(_DISPOSITION, ""))
    name = collapse_rfc2231_value(headers.get_param("name", "", _DISPOSITION))
    return name, headers.get_filename()


def _field_text(name: str, data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise InputError(
            f"The field {name[:200]!r} is not UTF-8 text. A file goes in the field `{IMAGE_FIELD}`."
        ) from None


def _by_name(fields: Iterable[tuple[str, str]]) -> dict[str, str | list[str]]:
    """Return the fields' values by name. A field that is repeated becomes a list."""
    texts = defaultdict(list)
    for name, text in fields:
        texts[name].append(text)
    return {name: own if len(own) > 1 else own[0] for name, own in texts.items()}
