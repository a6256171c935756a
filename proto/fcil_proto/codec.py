"""The one encoder and the one decoder of messages."""

import functools

import msgspec

from fcil_proto.errors import ProtocolError
from fcil_proto.messages import AnyMessage, Message

_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(AnyMessage)


def encode(message: Message) -> bytes:
    return msgspec.msgpack.encode(message)


def decode(data: bytes) -> Message:
    """Decode a message, ignoring unknown fields.

    Raises ProtocolError for an unknown type of message, a wrong type, size or shape, or NaN.
    """
    try:
        return _decoder.decode(data)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise ProtocolError(f"A message is malformed: {str(error)[:300]}") from None


def kind_of(message: Message) -> str:
    """Return the message's `type` on the wire."""
    return _tag_of(type(message))


@functools.cache
def _tag_of(kind: type[Message]) -> str:
    return str(kind.__struct_config__.tag)
