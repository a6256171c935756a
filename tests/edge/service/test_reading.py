import base64
import contextlib
import json
import socket
import sys
from urllib.parse import urlencode

import pytest

from fcil_edge.service import limits
from service_support import FORM, form, photos

(CAT,) = photos("cat", 1)
BASE64 = base64.b64encode(CAT).decode()
ROW = "[[" + ",".join(["0.5"] * 64) + "]]"


@pytest.mark.parametrize(
    ("path", "body", "headers", "cause"),
    [
        ("learn", CAT, {}, "`label`"),
        ("learn?label=cat", b"", {}, "no image"),
        ("learn?label=", CAT, {}, "1 to 200 characters"),
        ("learn?label=a%00b", CAT, {}, "control"),
        ("learn?label=caf%E9", CAT, {}, "UTF-8"),
        ("learn?label=cat&label=dog", CAT, {}, "1 images but 2 labels"),
        ("learn?label=cat&privat=true", CAT, {}, "unknown field `privat`"),
        ("learn?label=cat&private=maybe", CAT, {}, "private"),
        ("learn?label=cat&private=true", form([CAT], private="false"), FORM, "private"),
        ("learn?label=cat", CAT, {"Content-Encoding": "gzip"}, "Content-Encoding"),
        ("learn?label=cat", b"{}", {"Content-Type": "application/json"}, "learn-features"),
        ("learn?label=cat", form([CAT])[:-30], FORM, "malformed"),
        ("learn?label=cat", form([CAT, CAT])[:-19], FORM, "malformed"),
        ("learn?label=cat", CAT, FORM, "malformed"),
        ("learn?label=cat", form([CAT]), {"Content-Type": "multipart/form-data"}, "boundary"),
        ("learn?label=cat", form([CAT]).replace(b'"image"', b'"file"'), FORM, "not in 'file'"),
        (
            "learn",
            form([CAT], label="cat").replace(b"\ncat", b"\n\xff"),
            FORM,
            "'label' is not UTF-8",
        ),
        ("learn", form([CAT]).replace(b'"image"; filename="0.png"', b'"file"'), FORM, "`image`"),
        ("learn?label=cat", BASE64, {}, "base64"),
        ("learn?label=cat", urlencode({"image": BASE64}), {}, "base64"),
        (
            "learn?label=cat",
            f'{{"image": "{BASE64}"}}',
            {"Content-Type": "application/json"},
            "base64",
        ),
        ("learn?label=cat", form(image=f"data:image/png;base64,{BASE64}"), FORM, "data URL"),
        ("predict", form([CAT, CAT]), FORM, "one image at a time"),
        ("predict?top=0", CAT, {}, "top"),
        ("sync?timeout=nan", b"", {}, "timeout"),
        ("sync?timeout=1", b'{"timeout": 2}', {}, "Give it once"),
        ("sync", b"", {}, "no fleet"),
        ("learn-features", b"[1]", {}, "JSON object"),
        ("learn-features", b'{"label": "\xff"}', {}, "JSON object"),
        ("learn-features", b'{"features": ' + b"[" * 100_000, {}, "JSON object"),
        ("learn-features?label=a", b'{"features": []}', {}, "length >= 1"),
        ("learn-features?label=a", b'{"features": [[1, 2]]}', {}, "(N, 64)"),
        ("learn-features?label=a", b'{"features": [[1, 2], [3]]}', {}, "(N, 64)"),
        ("learn-features?label=a", f'{{"features": {ROW.replace("0.5", "1e99")}}}', {}, "past"),
        ("learn-features", f'{{"label": 7.5, "features": {ROW}}}', {}, "label"),
        ("learn-features", f'{{"label": "a", "private": null, "features": {ROW}}}', {}, "private"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_bad_input_names_its_cause_and_teaches_nothing(client, alone, path, body, headers, cause):
    reply = client.send("POST", f"/v1/{path}", body, headers)
    assert reply.failure == (400, "bad_input")
    assert cause in reply.json["message"]
    assert alone.progress() == {}


@pytest.mark.parametrize(
    "name", ["a;b.jpg", "a;b;c.jpg", "a; name=b.jpg", "été 猫.jpg", "5%22.jpg"]
)
@pytest.mark.filterwarnings("ignore::aiohttp.BadContentDispositionHeader")
def test_a_file_may_have_any_name(client, name):
    body = form([b"no image", CAT]).replace(b"0.png", name.encode())
    reply = client.send("POST", "/v1/learn?label=cat", body, FORM).json
    assert reply["result"]["learned"] == 1
    assert f"Cannot read {name}:" in reply["message"]


def test_one_row_and_a_whole_number_as_its_label(client):
    (row,) = json.loads(ROW)
    assert client.post("learn-features", features=row, label=7).json["learned"] == 1
    assert client.post("predict-features", features=row).json["predictions"][0]["label"] == "7"


def test_a_label_for_each_of_400_images_fits_the_query(client):
    labels = ["a tabby cat on a mat"] * 400
    assert client.upload("learn", [CAT] * 400, label=labels).json["duplicates"] == 399
    reply = client.upload("learn", [CAT], label=labels * 10)
    assert reply.failure == (413, "too_large")
    assert "in the form" in reply.json["message"]


def test_what_is_not_http_gets_a_failure_too(client):
    with socket.create_connection(client.address, 30) as link:
        link.sendall(b"POST /v1/learn?label=red fox HTTP/1.1\r\nHost: localhost\r\n\r\n")
        reply = json.loads(link.makefile("rb").read().partition(b"\r\n\r\n")[2])
    assert "Percent-encode spaces" in reply["message"]


def reply_to_headers_alone(client, path, length):
    with contextlib.closing(client.connect()) as connection:
        headers = {"Authorization": f"Bearer {client.token}", "Content-Length": str(length)}
        connection.request("POST", path, headers=headers)
        return connection.getresponse().status


def test_a_body_that_says_it_is_too_large_is_refused_unread(client):
    assert reply_to_headers_alone(client, "/v1/predict", limits.UPLOAD_BYTES + 1) == 413
    assert reply_to_headers_alone(client, "/v1/predict-features", limits.JSON_BYTES + 1) == 413


def test_a_body_that_stalls_is_given_up(client, monkeypatch):
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.05)
    assert reply_to_headers_alone(client, "/v1/predict", 10) == 408


@pytest.mark.parametrize("headers", [{}, FORM])
def test_a_body_of_unknown_length_has_the_same_limit(client, monkeypatch, headers):
    body = form([CAT]) if headers else CAT
    assert client.send("POST", "/v1/learn?label=cat", iter([body]), headers).status == 200
    monkeypatch.setattr(limits, "UPLOAD_BYTES", len(CAT) - 1)
    reply = client.send("POST", "/v1/learn?label=cat", iter([body]), headers)
    assert reply.failure == (413, "too_large")


def test_too_many_images(client, alone):
    reply = client.upload("learn", [CAT] * (limits.IMAGES + 1), label="cat")
    assert reply.failure == (413, "too_large")
    assert alone.progress() == {}


def test_no_request_names_a_file(client, alone, state, tmp_path):
    file = tmp_path / "cat.png"
    file.write_bytes(CAT)
    named = form([b""]).replace(b"0.png", bytes(file))
    for body, headers in (bytes(file), {}), (form(image=str(file)), FORM), (named, FORM):
        assert client.send("POST", "/v1/learn?label=cat", body, headers).status == 422
    assert client.send("POST", f"/v1/learn?label=cat&image={file}").status == 400
    assert alone.progress() == {}
    for path in "/../app.py", "/%2e%2e/app.py", f"/{state}/service-token":
        assert client.send("GET", path).failure == (404, "not_found")


def test_no_upload_touches_the_disk(client, state):
    marker = b"the end of a large image"
    large = CAT + bytes(8 * 2**20) + marker
    client.upload("learn", [CAT], label="cat")  # Whatever is imported at first use.
    opened, is_watching = [], True
    sys.addaudithook(lambda event, about: is_watching and event == "open" and opened.append(about))
    try:
        assert client.upload("learn", [large], label="cat").json["learned"] == 1
        assert client.send("POST", "/v1/predict", large).json["label"] == "cat"
    finally:
        is_watching = False
    written = {str(file) for file, mode, _ in opened if mode != "r"}
    assert written <= {str(state / "reserve")}
    assert not [file for file in state.iterdir() if marker in file.read_bytes()]
