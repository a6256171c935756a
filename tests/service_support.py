"""What the tests of `fcil-edge serve` and `fcil-fleet demo` share."""

import contextlib
import http.client
import io
import json
import os
import shutil
import ssl
import subprocess
from typing import NamedTuple
from urllib.parse import urlencode, urlsplit

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from fcil_edge.service.server import ServiceSettings, serving
from fcil_fleet.testing.loop_thread import LoopThread
from fcil_fleet.testing.tiny import tiny_images

FORM = {"Content-Type": "multipart/form-data; boundary=fcil-boundary"}


def photos(label, count=8, seed=0, kind="PNG"):
    """Files' bytes. Each is a distinct view to the tiny extractor."""
    files = []
    for pixels in tiny_images(label, count, np.random.default_rng(seed)):
        file = io.BytesIO()
        Image.fromarray(pixels).resize((256, 256), Image.Resampling.NEAREST).save(file, kind)
        files.append(file.getvalue())
    return files


def form(images=(), **fields):
    parts = [(f'name="{name}"', text.encode()) for name, text in fields.items()]
    parts += [(f'name="image"; filename="{n}.png"', image) for n, image in enumerate(images)]
    start = "--fcil-boundary\r\nContent-Disposition: form-data; {}\r\n\r\n"
    content = b"".join(start.format(names).encode() + data + b"\r\n" for names, data in parts)
    return content + b"--fcil-boundary--\r\n"


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def failure(self):
        return self.status, self.json["error"]


class Client:
    """Calls a service over a real socket. A header that is None is left out."""

    def __init__(self, url, token, certificate=None):
        self.url, self.token, self.certificate = url, token, certificate
        self.address = urlsplit(url).hostname, urlsplit(url).port

    def connect(self):
        if self.certificate is None:
            return http.client.HTTPConnection(*self.address, timeout=30)
        context = ssl.create_default_context(cafile=self.certificate)
        return http.client.HTTPSConnection(*self.address, timeout=30, context=context)

    def send(self, method, path, body=None, headers=None):
        wanted = {"Authorization": f"Bearer {self.token}"} | (headers or {})
        with contextlib.closing(self.connect()) as connection:
            connection.request(method, path, body, {k: v for k, v in wanted.items() if v})
            reply = connection.getresponse()
            return Reply(reply.status, reply.headers, reply.read())

    def get(self, operation):
        return self.send("GET", f"/v1/{operation}").json

    def upload(self, operation, images, **options):
        query = urlencode(options, doseq=True)
        return self.send("POST", f"/v1/{operation}?{query}", form(images), FORM)

    def post(self, operation, **values):
        return self.send("POST", f"/v1/{operation}", json.dumps(values))


@contextlib.contextmanager
def served(device, state, **settings):
    with contextlib.closing(LoopThread("service")) as loop:
        stack = contextlib.AsyncExitStack()
        service = loop.run(
            stack.enter_async_context(serving(device, state, ServiceSettings(**settings)))
        )
        try:
            yield Client(service.url, service.access.token, service.certificate)
        finally:
            loop.run(stack.aclose())


@contextlib.contextmanager
def running(command, last_line, **options):
    """A process, and what it printed up to the line that holds `last_line`."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(list(map(str, command)), **pipes, **options) as process:
        try:
            banner = ""
            while last_line not in banner:
                line = process.stdout.readline()
                assert line, banner
                banner += line
            yield process, banner
        finally:
            process.kill()


def launch(browser_type, video):
    """Chromium, with the MJPEG file `video` as its camera, or with none if that is None."""
    chromium = shutil.which(os.environ.get("FCIL_TEST_CHROMIUM", "chromium"))
    if chromium is None:
        pytest.skip("put chromium on PATH, or set FCIL_TEST_CHROMIUM")
    cameras = f"--use-fake-device-for-media-stream=device-count={int(video is not None)}"
    options = [cameras, f"--use-file-for-fake-video-capture={video}"] if video else [cameras]
    return browser_type.launch(executable_path=chromium, args=options)


@contextlib.contextmanager
def camera_browser(video):
    with sync_playwright() as playwright, launch(playwright.chromium, video) as browser:
        yield browser


def write_video(file, label):
    """Every frame is another view of the class."""
    file.write_bytes(b"".join(photos(label, 200, kind="JPEG")))
    return file


@contextlib.contextmanager
def tab(browser, link, permissions=("camera",), **options):
    """It fails on a script error, a breach of the page's policy, or a request to another site."""
    expect.set_options(timeout=30_000)
    problems, site = [], link.partition("#")[0]

    def check_request(request):
        if not request.url.removeprefix("blob:").startswith((site, "data:")):
            problems.append(request.url)

    with browser.new_context(permissions=permissions, **options) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and problems.append(line))
        page.on("request", check_request)
        page.goto(link)
        yield page
    assert not problems


def add_class(page, name):
    page.get_by_label("Teach a class").fill(name)
    page.keyboard.press("Enter")
    return page.get_by_role("region", name=name, exact=True)
