"""One accepted websocket, on a transport that only records."""

import asyncio

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.frames import Frame, Opcode

from fcil_aggregator.serving.connection import Endpoint, ServerConnection
from fcil_proto import limits

REQUEST = (
    b"GET / HTTP/1.1\r\nHost: a\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n"
    b"Sec-WebSocket-Protocol: fcil.2\r\n\r\n"
)


class Recorder(asyncio.Transport):
    def __init__(self, opening_seconds=60):
        self.written, self.opened = b"", []
        self.is_paused = self.has_ended = self.is_aborted = False
        self.connection = ServerConnection(
            Endpoint(None, {"/ca.pem": "PEM"}.get, self.opened.append, opening_seconds)
        )
        self.connection.connection_made(self)

    def feed(self, data, step=1000):
        for start in range(0, len(data), step):
            piece = data[start : start + step]
            self.connection.get_buffer(-1)[: len(piece)] = piece
            self.connection.buffer_updated(len(piece))

    def write(self, data):
        assert not self.has_ended
        self.written += data

    def write_eof(self):
        self.has_ended = True

    def pause_reading(self):
        self.is_paused = True

    def resume_reading(self):
        self.is_paused = False

    def is_closing(self):
        return self.is_aborted

    def abort(self):
        self.is_aborted = True
        asyncio.get_running_loop().call_soon(self.connection.connection_lost, None)


def frame(data, opcode=Opcode.BINARY, *, fin=True):
    return Frame(opcode, data, fin).serialize(mask=True)


def opened():
    wire = Recorder()
    wire.feed(REQUEST)
    wire.written = b""
    return wire


@pytest.mark.parametrize("step", [1, 7, 1000])
def test_messages_are_whole_however_the_bytes_are_cut(step):
    async def run():
        wire = Recorder()
        halves = frame(b"a\n", fin=False) + frame(b"?", Opcode.PING) + frame(b"b", Opcode.CONT)
        wire.feed(REQUEST + halves + frame(b"text", Opcode.TEXT), step)
        assert wire.opened == [wire.connection]
        assert wire.written.startswith(b"HTTP/1.1 101")
        assert wire.written.endswith(b"\r\n\r\n\x8a\x01?")
        assert [await wire.connection.recv() for _ in range(2)] == [b"a\nb", "text"]
        assert wire.connection.is_idle

    asyncio.run(run())


@pytest.mark.parametrize(
    ("request_bytes", "answer"),
    [
        (REQUEST.replace(b"GET /", b"GET /ca.pem"), b"HTTP/1.1 200"),
        (REQUEST.replace(b"Host", b"Origin"), b"HTTP/1.1 403"),
        (REQUEST.replace(b"fcil.2", b"fcil.1"), b"HTTP/1.1 400"),
        (b"nonsense\r\n\r\n", b""),
    ],
)
def test_any_other_request_opens_nothing(request_bytes, answer):
    async def run():
        wire = Recorder()
        wire.feed(request_bytes + REQUEST + frame(b"hello"))
        assert (wire.written[:12], wire.opened, wire.has_ended) == (answer, [], True)

    asyncio.run(run())


def test_a_request_that_never_ends_is_given_up():
    async def run():
        wire = Recorder(opening_seconds=0.01)
        wire.feed(REQUEST[:-2])
        await asyncio.wait_for(wire.connection.wait_closed(), 10)

    asyncio.run(run())


def test_fragments_count_towards_one_limit():
    async def run():
        wire, half = opened(), bytes(limits.FRAME_BYTES // 2 + 1)
        wire.feed(frame(half, fin=False) + frame(half, Opcode.CONT))
        with pytest.raises(ConnectionClosed):
            await wire.connection.recv()

    asyncio.run(run())


def test_reading_stops_while_messages_wait():
    async def run():
        wire = opened()
        wire.feed(frame(b"1") * 3)
        for _ in range(3):
            assert wire.is_paused
            await wire.connection.recv()
        assert not wire.is_paused

    asyncio.run(run())


def test_nothing_piles_up_for_a_device_that_does_not_read():
    async def run():
        wire = opened()
        wire.connection.pause_writing()
        sending = asyncio.create_task(wire.connection.send(b"head"))
        wire.feed(frame(b"", Opcode.PING) * 10)
        await wire.connection.pong()
        await asyncio.sleep(0)
        assert (wire.written, sending.done()) == (b"\x82\x04head", False)
        wire.abort()
        with pytest.raises(ConnectionClosed):
            await sending

    asyncio.run(run())


def test_the_last_ping_during_a_download_is_answered_after_it():
    async def run():
        wire = opened()
        wire.connection.pause_writing()
        wire.feed(frame(b"1", Opcode.PING) + frame(b"2", Opcode.PING))
        wire.feed(frame(b"a message"))
        for _ in range(2):
            wire.connection.resume_writing()
        assert wire.written == b"\x8a\x012"

    asyncio.run(run())


def test_an_idle_link_tells_of_its_next_message_and_of_its_end():
    async def run():
        wire, news = opened(), []
        wire.connection.call_on_news(lambda: news.append("message"))
        wire.feed(frame(b"", Opcode.PONG))
        assert not news
        wire.feed(frame(b"1") + frame(b"2"))
        wire.connection.call_on_news(lambda: news.append("end"))
        wire.feed(frame(b"", Opcode.CLOSE))
        assert news == ["message", "end"]
        assert [await wire.connection.recv() for _ in range(2)] == [b"1", b"2"]
        assert not wire.connection.is_idle

    asyncio.run(run())
