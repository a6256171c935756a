"""What a prediction costs through `fcil-edge serve`, beyond the same one through the SDK.

The service is a process of its own, on loopback. Each image is named both ways in turn, so that
both meet the same noise. The target is 2 ms.
"""

import argparse
import contextlib
import http.client
import io
import json
import re
import shutil
import ssl
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import psutil
from PIL import Image
from sklearn.datasets import load_sample_images

from fcil_edge import Device
from fcil_edge.service.tls import self_signed_context
from fcil_proto.commands.display import print_table

CLASSES, VIEWS = 100, 5
EDGE = Path(sys.executable).with_name("fcil-edge")
FORM_START = b'--part\r\nContent-Disposition: form-data; name="image"; filename="a.jpg"\r\n\r\n'
Connect = Callable[[], http.client.HTTPConnection]


def camera_frame() -> bytes:
    photo = Image.fromarray(load_sample_images().images[0]).resize((640, 480))
    file = io.BytesIO()
    photo.save(file, "JPEG", quality=85)
    return file.getvalue()


def teach(state: Path, extractor: Path) -> np.ndarray:
    """Made-up classes, since a head's cost depends only on its size. Returns one feature."""
    with Device(state, extractor=extractor) as device:
        shape = CLASSES * VIEWS, device.extractor().info.dim
        rows = np.random.default_rng(0).random(shape, np.float32)
        device.learn_features(rows, [str(row // VIEWS) for row in range(len(rows))])
    return rows[:1]


@contextlib.contextmanager
def service(state: Path, *, tls: bool) -> Iterator[Connect]:
    command = [EDGE, "serve", "--state", state, "--listen", "127.0.0.1:0"]
    certificate = state / "service-cert.pem"
    if tls:
        self_signed_context(state, ["127.0.0.1"])
        command += ["--tls-cert", certificate, "--tls-key", state / "service-key.pem"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            address = re.search(r"://(\S+)", process.stdout.readline())[1]
            if tls:
                context = ssl.create_default_context(cafile=certificate)
                yield lambda: http.client.HTTPSConnection(address, context=context)
            else:
                yield lambda: http.client.HTTPConnection(address)
        finally:
            process.terminate()


def compare(sdk: Callable[[], object], served: Callable[[], object], turns: int) -> list[str]:
    """In milliseconds: the median of each and of their difference, and the mean extra CPU time.

    On a busy machine the medians mostly measure waits for a core. The CPU time, which counts both
    the client and the service, does not.
    """
    (server,) = psutil.Process().children()
    times, own_cpu = np.zeros((turns, 2)), np.zeros(2)
    for call in sdk, served:  # The first call solves the head.
        call()
    server_started = sum(server.cpu_times()[:2])
    for turn in range(turns):
        for column, call in enumerate([sdk, served]):
            started, cpu_started = time.perf_counter(), time.process_time()
            call()
            times[turn, column] = time.perf_counter() - started
            own_cpu[column] += time.process_time() - cpu_started
    extra_cpu = sum(server.cpu_times()[:2]) - server_started + own_cpu[1] - own_cpu[0]
    figures = [*np.median(times, axis=0), np.median(times[:, 1] - times[:, 0]), extra_cpu / turns]
    return [f"{1e3 * seconds:.2f}" for seconds in figures]


def measure(
    device: Device, row: np.ndarray, connect: Connect, token: str, turns: int
) -> dict[str, list[str]]:
    frame, connection = camera_frame(), connect()
    form, vector = FORM_START + frame + b"\r\n--part--\r\n", json.dumps({"features": row.tolist()})

    def post(path: str, body: bytes | str, media_type: str) -> object:
        headers = {"Authorization": f"Bearer {token}", "Content-Type": media_type}
        connection.request("POST", path, body, headers)
        reply = connection.getresponse()
        if reply.status != 200:
            raise RuntimeError(reply.read())
        return json.load(reply)

    def post_frame() -> object:
        return post("/v1/predict", frame, "image/jpeg")

    def reconnect_and_post_frame() -> object:
        connection.close()
        return post_frame()

    def post_form() -> object:
        return post("/v1/predict", form, "multipart/form-data; boundary=part")

    def post_vector() -> object:
        return post("/v1/predict-features", vector, "application/json")

    def predict_frame() -> object:
        return device.predict(frame)

    with contextlib.closing(connection):
        return {
            "JPEG as the body": compare(predict_frame, post_frame, turns),
            "JPEG in a form": compare(predict_frame, post_form, turns),
            "One vector": compare(lambda: device.predict_features(row), post_vector, turns),
            "JPEG, new connection": compare(predict_frame, reconnect_and_post_frame, turns),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("extractor", type=Path, metavar="EXTRACTOR.onnx")
    parser.add_argument("--turns", type=int, default=300, metavar="N", help="(default: 300)")
    arguments, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        own, served = Path(folder, "own"), Path(folder, "served")
        row = teach(own, arguments.extractor)
        shutil.copytree(own, served)
        for tls in False, True:
            with Device(own) as device, service(served, tls=tls) as connect:
                token = (served / "service-token").read_text().strip()
                cases = measure(device, row, connect, token, arguments.turns)
            rows += [[case, "https" if tls else "http", *times] for case, times in cases.items()]
    print_table(["Request", "Link", "SDK, ms", "Service, ms", "More, ms", "More CPU, ms"], rows)


if __name__ == "__main__":
    main()
