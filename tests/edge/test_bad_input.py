"""Whatever a device is given or finds on its disk, only an FcilError comes out, and no output."""

import asyncio
import contextlib
import inspect
import io
import itertools
import shutil
import warnings
from collections.abc import AsyncIterator, Iterator
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image

from device_support import burst, images
from fcil_edge import AsyncDevice, Budget, Device, Extractor, FcilError, Predictor
from fcil_edge.cli.main import main
from fcil_fleet import Fleet
from support import write_classes

reusing_fixtures = settings(
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow]
)
ODD_VALUES = [
    *(None, True, 0, -1, 3, 2**70, 10**400, -0.5, float("nan"), float("inf"), 1j, Fraction(1, 3)),
    *("", " ", "cat", "x" * 5000, "\0", "\ud800", b"", b"\x89PNG\r\n\x1a\n", bytearray(3)),
    *(object(), object, print, range(3), ..., Path("nowhere"), Path(), np.float32(2), np.str_("a")),
    *(Image.new("1", (1, 1)), Image.new("RGB", (0, 0)), Image.new("F", (4, 4), float("nan"))),
]
ARRAYS = arrays.arrays(
    arrays.scalar_dtypes()
    | st.sampled_from([np.dtype("uint8"), np.dtype("float32"), np.dtype("U2")]),
    st.sampled_from(
        [(), (0,), (2,), (64,), (0, 64), (2, 64), (2, 63), (4, 4, 3), (2, 4, 4, 3), (0, 0, 3)]
    ),
)
ONE_VALUE = st.integers(0, len(ODD_VALUES) - 1).map(ODD_VALUES.__getitem__) | ARRAYS
ANYTHING = st.one_of(
    ONE_VALUE,
    ONE_VALUE,
    st.lists(ONE_VALUE, max_size=3),
    st.lists(ONE_VALUE, max_size=3).map(iter),
    st.dictionaries(st.text(max_size=2), ONE_VALUE, max_size=2),
    st.frozensets(st.text(max_size=2), max_size=2),
    st.builds(io.BytesIO, st.binary(max_size=4)) | st.builds(io.StringIO),
)
CATS, ROWS = images("cat", 2), np.random.default_rng(0).random((2, 64))
RIGHT = {
    "image": CATS[0],
    "images": CATS,
    "features": ROWS,
    "labels": "cat",
    "label": "dog",
    "name": "dog",
    "new_name": "hound",
    "sharing": "open",
}
SEEDS = itertools.count()
METHODS = [name for name in dir(Device) if name[0] != "_" and callable(getattr(Device, name))]


@contextlib.contextmanager
def only_fcil_errors(capfd):
    with warnings.catch_warnings(), contextlib.suppress(FcilError):
        warnings.simplefilter("error", RuntimeWarning)
        yield
    assert capfd.readouterr() == ("", "")


def spoiled(data, function, right):
    """Arguments for `function`, of which one is anything at all."""
    names = [name for name in inspect.signature(function).parameters if name != "self"]
    arguments = {name: right[name] for name in names if name in right}
    return arguments | {data.draw(st.sampled_from(names)): data.draw(ANYTHING)} if names else {}


async def collected(items):
    return [item async for item in items]


def consume(result):
    if isinstance(result, AsyncIterator):
        return asyncio.run(collected(result))
    return list(result) if isinstance(result, Iterator) else result


@pytest.mark.parametrize("method", sorted(set(METHODS) - {"close"}))
@reusing_fixtures
@given(data=st.data())
def test_any_argument_to_a_method(alone, state, capfd, method, data):
    alone.learn(images("owl", 2, seed=next(SEEDS)), "owl")
    added = alone.learn(images("eel", 1, seed=next(SEEDS)), "eel").addition
    right = RIGHT | {"addition": added} if method in ("undo", "relabel") else RIGHT
    arguments = spoiled(data, getattr(Device, method), right | {"source": CATS})
    assume(not isinstance(arguments.get("source"), int))  # It would open this machine's camera.
    with Predictor(state) as predictor, only_fcil_errors(capfd):
        front = data.draw(st.sampled_from([alone, alone, AsyncDevice(alone), predictor]))
        result = getattr(front if hasattr(front, method) else alone, method)(**arguments)
        consume(asyncio.run(result) if inspect.iscoroutine(result) else result)
    with only_fcil_errors(capfd):
        alone.progress()
    assert alone.predict(CATS[0]).label in alone.classes


@pytest.mark.parametrize("kind", [Device, Predictor, Budget, AsyncDevice, Extractor])
@settings(reusing_fixtures, max_examples=150)
@given(data=st.data())
def test_any_argument_to_a_constructor_or_to_close(
    state, tiny_file, capfd, monkeypatch, kind, data
):
    monkeypatch.chdir(state.parent)
    right = {"state": state, "extractor": tiny_file, "source": tiny_file, "bytes": 10}
    with only_fcil_errors(capfd):
        made = kind(**spoiled(data, kind, right))
        if kind in (Device, Predictor):
            with made:
                made.close(**spoiled(data, made.close, {}))


@pytest.fixture(scope="module")
def used(tmp_path_factory):
    """A fleet, some photos, and the folder of a device that has a little of everything."""
    folder = tmp_path_factory.mktemp("used")
    photos = write_classes(folder / "photos", {"cat": 6, "bee": 2})
    with Fleet(0, method="prototypes") as fleet:
        with Device(folder / "state", fleet.operator.invite(), budget=Budget(10**8)) as device:
            for label in "cat", "dog", "owl":
                device.learn(images(label, 10), label)
            device.sync()
            device.correct(images("dog", 1), "owl")
            device.learn(burst(images("eel", 1)[0], 40), "eel", subject="one eel")
            device.learn(images("me", 2), "me", private=True)
            device.sync()
        yield folder / "state", photos


@settings(reusing_fixtures, max_examples=30)
@given(data=st.data())
def test_any_damage_to_a_stored_file(used, tmp_path, capfd, data):
    original, photos = used
    state = tmp_path / "damaged"
    shutil.rmtree(state, ignore_errors=True)
    shutil.copytree(original, state)
    files = sorted(state.iterdir()) + [state / "device.db"] * 10
    file = files[data.draw(st.integers(0, len(files) - 1))]
    content = np.frombuffer(file.read_bytes() or b"-", np.uint8).copy()
    # Most of a database is empty pages, so the place is drawn among the bytes that hold something.
    places = np.flatnonzero(content)
    place = np.random.default_rng(data.draw(st.integers(0, 2**32))).choice(places)
    if data.draw(st.sampled_from(["flip"] * 4 + ["truncate"])) == "flip":
        content[place] ^= data.draw(st.sampled_from([1, 0x10, 0x40, 0x80, 0xFF]))
    else:
        content = content[:place]
    file.write_bytes(content.tobytes())

    with only_fcil_errors(capfd), Predictor(state) as predictor:
        predictor.predict(CATS[0])
    with only_fcil_errors(capfd), Device(state, background=False) as device:
        for call in (
            lambda: device.predict(CATS[0]),
            device.progress,
            lambda: device.learn(images("eel", 5, seed=1), "eel"),
            lambda: device.correct(images("dog", 10), "dog"),
            lambda: device.unlearn(CATS),
            lambda: device.unlearn_class("owl"),
            lambda: device.share(5),
        ):
            with only_fcil_errors(capfd):
                call()
    for command in f"learn {photos} --offline", f"evaluate {photos}", "progress":
        with contextlib.suppress(SystemExit):
            main([*command.split(), "--state", str(state)])
        assert "Traceback" not in capfd.readouterr().err
