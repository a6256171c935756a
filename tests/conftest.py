import logging
import os
import secrets
import tarfile
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from hypothesis import HealthCheck, settings

from fcil_proto.sockets.link import Link

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")
pytest_plugins = ["pytester"]


def pytest_addoption(parser):
    parser.addoption("--faults", type=int, default=12, help="faults in the seeded fault test")
    parser.addoption("--sequences", type=int, default=3, help="seeds of the two sequence tests")
    parser.addoption("--ray-runs", type=int, default=1, help="Ray runs to compare with a local one")
    parser.addoption("--reconnects", type=int, default=300, help="reconnects in the leak test")


def pytest_generate_tests(metafunc):
    if "sequence" in metafunc.fixturenames:
        metafunc.parametrize("sequence", range(metafunc.config.getoption("--sequences")))


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in "FCIL_JOIN", "FCIL_DATABASE", "FCIL_HELPER", "FCIL_PAIRING":
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(autouse=True)
def no_swallowed_errors(caplog, request):
    """Both sides log what goes wrong in the background. A test fails on any such error."""
    yield
    errors = [
        record.getMessage()
        for record in caplog.get_records("call")
        if record.name.startswith(("fcil", "asyncio"))
        and (record.levelno >= logging.ERROR or record.exc_info)
    ]
    assert not errors or request.node.get_closest_marker("logs_errors")


@pytest.fixture
def sent(monkeypatch):
    """Every message that a device sends."""
    messages, send = [], Link.send

    async def record(self, message):
        if self.socket.on_device:
            messages.append(message)
        await send(self, message)

    monkeypatch.setattr(Link, "send", record)
    return messages


@pytest.fixture
def postgres():
    """The URL of a new database, on the server that FCIL_TEST_POSTGRES names."""
    import psycopg

    server = os.environ.get("FCIL_TEST_POSTGRES") or pytest.skip("FCIL_TEST_POSTGRES is not set")
    name = f"fcil_{secrets.token_hex(6)}"
    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
        yield urlsplit(server)._replace(path=f"/{name}").geturl()
        connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request):
    return request.getfixturevalue("postgres") if request.param == "postgres" else None


@pytest.fixture(scope="session")
def tiny_file(tmp_path_factory):
    from fcil_fleet.testing.tiny import tiny_extractor

    file = tmp_path_factory.mktemp("tiny") / "tiny.onnx"
    file.write_bytes(tiny_extractor())
    return file


@pytest.fixture(scope="session")
def data_folder():
    return Path(os.environ.get("FCIL_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))


@pytest.fixture(scope="session")
def cifar_sample(data_folder, tmp_path_factory):
    """60 training and 20 test images of each of CIFAR-100's first 30 classes."""
    if not (data_folder / "cifar100-train.tar.gz").exists():
        pytest.skip("set FCIL_TEST_DATA to a folder with cifar100-train.tar.gz and -test.tar.gz")
    root = tmp_path_factory.mktemp("cifar")
    for split, every, count in ("train", 8, 60), ("test", 5, 20):
        with tarfile.open(data_folder / f"cifar100-{split}.tar.gz") as archive:
            by_class = {}
            for member in archive:
                if member.isfile():
                    by_class.setdefault(Path(member.name).parent.name, []).append(member)
            chosen = [
                member
                for name in sorted(by_class)[:30]
                for member in sorted(by_class[name], key=lambda m: m.name)[::every][:count]
            ]
            for member in sorted(chosen, key=lambda member: member.offset):
                file = root / split / Path(*Path(member.name).parts[-2:])
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(archive.extractfile(member).read())
    return root
