import contextlib
import os
import re
import subprocess
import sys

from service_support import Client, photos, running
from support import SCRIPTS, guide_blocks, samples, write_classes

SERVE = [SCRIPTS / "fcil-edge", "serve"]


def serve(state, *options):
    return running([*SERVE, "--state", state, "--listen", "127.0.0.1:0", *options], "openapi.json")


def url_in(banner):
    return re.search(r"http\S+", banner)[0]


def test_the_guides_curl_examples(fleet, tmp_path):
    write_classes(tmp_path / "photos", dict.fromkeys(["cat", "dog", "owl"], 6))
    for folder in (tmp_path / "photos").iterdir():
        for number, file in enumerate(sorted(folder.iterdir()), 1):
            file.rename(folder / f"{number}.png")
    rows = fleet[0].extractor().embed(photos("fox")).tolist()
    (tmp_path / "fox.json").write_text(f'{{"features": {rows}}}')
    script = guide_blocks("guides/service.md", "sh")
    with serve(tmp_path / "device", "--join", fleet.operator.invite()) as (_, banner):
        script = script.replace("http://127.0.0.1:8770", url_in(banner))
        options = {"cwd": tmp_path, "env": os.environ | {"no_proxy": "*"}, "timeout": 120}
        done = subprocess.run(["bash", "-ec", script], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    assert '{"label":"cat"' in done.stdout
    assert '{"predictions":[{"label":"fox"' in done.stdout
    assert {name: count for name, count in samples(fleet).items() if count} == {"cat": 5, "fox": 8}


def test_it_stops_cleanly_keeps_what_it_learned_and_prints_no_token(state, tiny_file):
    with serve(state, "--extractor", tiny_file) as (process, banner):
        token = (state / "service-token").read_text().strip()
        Client(url_in(banner), token).upload("learn", photos("cat"), label="cat")
        process.terminate()
        output = banner + process.stdout.read()
        assert process.wait() == 0
    assert token not in output
    assert "It has joined no fleet." in output
    with serve(state) as (_, banner):
        reply = Client(url_in(banner), token).upload("predict", photos("cat", 1))
        assert reply.json["label"] == "cat"


def test_a_port_that_is_taken(client, tmp_path):
    options = ["--state", tmp_path / "other", "--listen", client.url.removeprefix("http://")]
    done = subprocess.run([*SERVE, *options], capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert done.stderr.endswith("Change --listen.\n")
    assert "Traceback" not in done.stderr


def test_neither_the_sdk_nor_the_options_load_the_server():
    script = (
        "import sys, fcil_edge.cli.serving, fcil_fleet.cli.demo; assert 'numpy' not in sys.modules;"
        "from fcil_edge import AsyncDevice, Device; assert 'aiohttp' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0


def test_a_sync_that_waits_holds_up_neither_predictions_nor_a_stop(fleet, state):
    with serve(state, "--join", fleet.operator.invite()) as (process, banner):
        client = Client(url_in(banner), (state / "service-token").read_text().strip())
        client.upload("learn", photos("cat"), label="cat")
        fleet.stop_aggregator()
        with contextlib.closing(client.connect()) as waiting:
            headers = {"Authorization": f"Bearer {client.token}"}
            waiting.request("POST", "/v1/sync?timeout=600", headers=headers)
            assert client.upload("predict", photos("cat", 1)).json["label"] == "cat"
            process.terminate()
            assert process.wait(30) == 0
        assert "Traceback" not in process.stdout.read()
