"""`watch` on frames that an app supplies."""

import asyncio
import io
import itertools
import threading
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from device_support import burst
from fcil_edge import AsyncDevice, Extractor, InputError, NoClassesError, Predictor, StateError
from support import eventually
from video_support import answers, scene, story, teach


@pytest.fixture
def device(alone):
    teach(alone, "cat", "dog")
    return alone


@pytest.fixture
def runs(device, monkeypatch):
    """A list that grows with each run of the extractor."""
    calls, embed = [], Extractor.embed
    monkeypatch.setattr(Extractor, "embed", lambda *given: calls.append(1) or embed(*given))
    return calls


@pytest.mark.parametrize("fps", [5, 10, 29.97])
def test_each_steady_answer_is_one_event_and_a_glimpse_is_none(device, fps):
    parts = ("cat", 2), ("dog", 0.4), ("cat", 1.6), ("dog", 2), ("owl", 1), ("eel", 1), ("cat", 2)
    events = list(device.watch(story(*parts, fps=fps), fps))
    assert answers(events) == ["cat", "dog", None, "cat"]
    assert [event.time for event in events] == pytest.approx([0.8, 4.8, 6.8, 8.8], abs=0.25)
    assert events[0].score == pytest.approx(device.predict(scene("cat")).score)


def test_the_app_says_how_long_an_answer_must_last(device):
    frames = story(("cat", 3), ("dog", 0.4), ("cat", 1), ("dog", 1), fps=30)
    assert answers(device.watch(frames, 30, steady=0.2)) == ["cat", "dog", "cat", "dog"]
    assert answers(device.watch(frames, 30, steady=2)) == ["cat"]


def test_frames_may_have_times_and_be_any_kind_of_image(device):
    Image.fromarray(scene("dog")).save(file := io.BytesIO(), "PNG")
    cat = scene("cat")[..., ::-1]
    frames = [(100, cat), (101, cat), (105, file.getvalue()), (109, Image.open(file))]
    events = list(device.watch(frames, bgr=True))
    assert [(event.label, event.time) for event in events] == [("cat", 101), ("dog", 109)]
    with pytest.raises(InputError, match="before the last"):
        list(device.watch(frames[::-1]))
    with pytest.raises(InputError, match="For one image"):
        device.watch(cat)


def test_the_extractor_rests_while_what_it_would_see_is_still(device, runs):
    noise = np.random.default_rng(0).integers(256, size=(100, 64, 32, 3), dtype=np.uint8)
    still = burst(scene("cat"), 100)
    frames = np.concatenate([noise, still, noise], axis=2)
    assert answers(device.watch(frames)) == ["cat"]
    assert len(runs) == 5  # Every 2 s.
    runs.clear()
    assert answers(device.watch(frames, region=(0, 0, 0.25, 1))) == [None]
    assert len(runs) == 50


def test_it_follows_new_heads_and_waits_for_the_first(alone, state):
    def frames():
        yield from story(("cat", 1))
        teach(alone, "dog", "owl")
        yield from story(("cat", 1.2))
        teach(alone, "cat")
        yield from story(("cat", 1.2))

    with Predictor(state) as predictor:
        with pytest.raises(NoClassesError):
            list(predictor.watch(story(("cat", 1))))
        assert answers(predictor.watch(frames())) == [None, "cat"]


def test_closing_the_device_ends_it(device):
    events = device.watch(itertools.cycle(story(("cat", 2), ("dog", 2))))
    assert next(events).label == "cat"
    device.close()
    assert list(events) == []
    with pytest.raises(StateError, match="closed"):
        device.watch([])


def test_memory_is_flat(device):
    events = device.watch(itertools.cycle(story(("cat", 1), ("dog", 1), fps=5)), 5)
    tracemalloc.start()
    try:
        used = [
            all(itertools.islice(events, 60)) and tracemalloc.get_traced_memory()[0]
            for _ in range(3)
        ]
    finally:
        tracemalloc.stop()
    assert used[2] - used[1] < 5000


def test_an_async_app_watches_and_cancels(device):
    async def camera(stalled):
        for frame in story(("cat", 1), ("dog", 1)):
            yield frame
        stalled.set()
        await asyncio.Event().wait()

    async def follow(source, events):
        async for event in AsyncDevice(device).watch(source):
            events.append(event)

    async def app():
        stalled, events = asyncio.Event(), []
        await follow(story(("dog", 1)), events)
        task = asyncio.ensure_future(follow(camera(stalled), events))
        await stalled.wait()
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        assert answers(events) == ["dog", "cat", "dog"]

    asyncio.run(app())
    eventually(lambda: all(thread.name != "fcil-call" for thread in threading.enumerate()))
