"""Slow, idle and many clients hold up no other."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from fcil_edge.service import limits
from service_support import FORM, form, photos
from support import eventually

(CAT,) = photos("cat", 1)
LARGE = CAT + bytes(3 * 2**20)


@pytest.fixture
def client(client):
    client.upload("learn", [CAT], label="cat")
    return client


@contextlib.contextmanager
def stalled(client, count, sent=b"", **headers):
    """Uploads that the service has begun to read, and that never end."""
    headers |= {"Authorization": f"Bearer {client.token}", "Content-Length": str(2**23)}
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            connection = stack.enter_context(contextlib.closing(client.connect()))
            connection.request("POST", "/v1/predict", sent, headers)
        client.send("GET", "/healthz")
        yield


@pytest.mark.parametrize(
    ("sent", "headers"),
    [(b"", {}), (LARGE, {}), (form([CAT])[:-30], FORM)],
    ids=["headers", "half", "form"],
)
def test_stalled_uploads_hold_no_turn(client, sent, headers):
    with stalled(client, 8, sent, **headers):
        for image in CAT, LARGE:
            assert client.send("POST", "/v1/predict", image).json["label"] == "cat"


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(limits, "BODIES_IN_MEMORY", 0)


def test_when_memory_is_short_large_bodies_take_turns_and_small_ones_pass(little_memory, client):
    with ThreadPoolExecutor(6) as pool:
        with stalled(client, 1, LARGE):
            waiting = [pool.submit(client.send, "POST", "/v1/predict", LARGE) for _ in range(6)]
            assert client.send("POST", "/v1/predict", CAT).status == 200
        assert [reply.result().status for reply in waiting] == [200] * 6


def test_too_many_calls_are_refused_and_health_still_answers(client, monkeypatch):
    monkeypatch.setattr(limits, "OPEN_CALLS", 3)
    with stalled(client, 3):
        assert client.send("GET", "/v1/status").failure == (503, "busy")
        assert client.send("GET", "/healthz").status == 200
    eventually(lambda: client.send("GET", "/v1/status").status == 200)


def test_the_oldest_idle_connections_give_way_with_one_warning(client, monkeypatch, caplog):
    monkeypatch.setattr(limits, "IDLE_CONNECTIONS", 10)
    with contextlib.ExitStack() as stack:
        upload = stack.enter_context(contextlib.closing(client.connect()))
        headers = {"Authorization": f"Bearer {client.token}", "Content-Length": str(len(CAT))}
        upload.request("POST", "/v1/predict", CAT[:9], headers)
        client.send("GET", "/healthz")
        idle = [stack.enter_context(socket.create_connection(client.address, 9)) for _ in range(30)]
        assert client.send("GET", "/healthz").status == 200
        assert [link.recv(1) for link in idle[:20]] == [b""] * 20
        upload.send(CAT[9:])
        assert upload.getresponse().status == 200
    assert caplog.text.count("connections are idle") == 1
