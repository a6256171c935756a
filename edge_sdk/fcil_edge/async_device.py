"""`Device` for asyncio apps."""

import asyncio
import functools
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Coroutine, Iterable, Sequence
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from fcil_edge.device import Device
from fcil_edge.inference.images import ImageSource
from fcil_edge.sync.events import Goal
from fcil_edge.sync.threads import in_thread
from fcil_edge.teaching import arguments
from fcil_edge.teaching.calls import EXTRACTOR_SECONDS
from fcil_edge.teaching.results import Synced
from fcil_edge.watching.async_events import async_events
from fcil_edge.watching.looks import TimedFrame, WatchSource
from fcil_edge.watching.steady import STEADY_SECONDS, WatchEvent
from fcil_learning.predicting.classifier import Prediction
from fcil_proto.errors import ImageError, InputError

_P = ParamSpec("_P")
_T = TypeVar("_T")
_THREADS = 16
"""The most predictions, and the most other calls, that run at once."""


def _threaded(
    method: Callable[Concatenate[Device, _P], _T], *, teaches: bool = False
) -> Callable[Concatenate["AsyncDevice", _P], Coroutine[Any, Any, _T]]:
    """Wrap a method of `Device` as a coroutine that runs it on a thread.

    A call that `teaches` needs the extractor, and waits for that without a thread.
    """

    async def call(self: "AsyncDevice", /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        if teaches:
            await self._fetch_extractor(kwargs.get("timeout", EXTRACTOR_SECONDS))
        async with self._teaching if teaches else self._reading:
            return await in_thread(lambda: method(self.device, *args, **kwargs), "fcil-call")

    functools.update_wrapper(call, method)
    return call


class AsyncDevice:
    """A `Device` for asyncio apps: its methods as coroutines, which never use the loop's executor.

    Each method takes the same arguments, and raises the same errors, as that of `Device`.
    Cancelling a call ends the wait at once. Work that has begun, such as a `learn`, still runs to
    its end. The properties are on the attribute `device`. Leaving an `async with` block closes the
    device.

    Args:
        device: The open `Device` to wrap.

    Raises:
        InputError: `device` is not a `Device`.
    """

    def __init__(self, device: Device) -> None:
        if not isinstance(device, Device):
            raise InputError(f"AsyncDevice takes a Device, not {type(device).__name__}.")
        self.device = device
        self._teaching, self._reading = asyncio.Semaphore(_THREADS), asyncio.Semaphore(_THREADS)

    learn = _threaded(Device.learn, teaches=True)
    learn_features = _threaded(Device.learn_features, teaches=True)
    correct = _threaded(Device.correct, teaches=True)
    correct_features = _threaded(Device.correct_features, teaches=True)
    unlearn = _threaded(Device.unlearn, teaches=True)
    unlearn_features = _threaded(Device.unlearn_features, teaches=True)
    unlearn_class = _threaded(Device.unlearn_class)
    add_class = _threaded(Device.add_class)
    set_sharing = _threaded(Device.set_sharing)
    rename_class = _threaded(Device.rename_class)
    additions = _threaded(Device.additions)
    undo = _threaded(Device.undo)
    relabel = _threaded(Device.relabel)
    calibrate = _threaded(Device.calibrate)
    calibrate_features = _threaded(Device.calibrate_features)
    leave = _threaded(Device.leave)
    progress = _threaded(Device.progress)
    predict = _threaded(Device.predict)
    predict_features = _threaded(Device.predict_features)

    async def predict_all(
        self,
        images: Iterable[ImageSource],
        top: int = 5,
        *,
        classes: Iterable[str] | None = None,
        region: Sequence[float] | None = None,
        bgr: bool = False,
    ) -> list[Prediction | ImageError]:
        """Name many images, and return a list with each one's `Prediction` or `ImageError`.

        The list is in the order of `images`. The arguments and the errors are as in
        `Device.predict_all`.
        """

        def predict_all() -> list[Prediction | ImageError]:
            return list(
                self.device.predict_all(images, top, classes=classes, region=region, bgr=bgr)
            )

        async with self._reading:
            return await in_thread(predict_all, "fcil-call")

    def watch(
        self,
        source: WatchSource | AsyncIterable[ImageSource | TimedFrame],
        fps: float = 10,
        *,
        steady: float = STEADY_SECONDS,
        region: Sequence[float] | None = None,
        bgr: bool = False,
    ) -> AsyncGenerator[WatchEvent, None]:
        """Follow a stream with `async for`, and yield an event when its steady answer changes.

        The arguments, the events and the errors are as in `Device.watch`, except that `source` may
        also be an async iterable of frames. Cancelling the task, or closing the generator, lets go
        of the source.
        """
        return async_events(
            source,
            lambda frames, is_left: self.device._watch(frames, fps, steady, region, bgr, is_left),
        )

    async def share(self, timeout: float | None = 60) -> Synced:
        """Wait until the aggregator has stored all that can be shared, but not for a head.

        `timeout` is in seconds, or None for no limit. The result, a `Synced`, says where this
        device's images are. The errors are as in `Device.share`.
        """
        return await self._wait_for(Goal.SHARE, timeout)

    async def sync(self, timeout: float | None = 60) -> Synced:
        """Share, wait for the aggregator to decide on that task, and fetch the head in force.

        `timeout` is in seconds, or None for no limit. The result, a `Synced`, says where this
        device's images are, and which of them the head lacks. The errors are as in `Device.sync`.
        """
        return await self._wait_for(Goal.SYNC, timeout)

    async def close(self, timeout: float | None = 5) -> None:
        """Close the device, waiting at most `timeout` seconds for its background work to stop.

        A `timeout` of None sets no limit. All that was learned is on disk, and is shared when the
        folder is next opened.
        """
        await in_thread(lambda: self.device.close(timeout), "fcil-call")

    async def _wait_for(self, goal: Goal, timeout: object) -> Synced:
        await self.device._live_worker().wait_async(goal, arguments.time_limit(timeout))
        return await in_thread(lambda: self.device.counts, "fcil-call")

    async def _fetch_extractor(self, timeout: object) -> None:
        async with self._teaching:
            must_fetch = await in_thread(self.device._must_fetch_extractor, "fcil-call")
        if must_fetch:
            await self._wait_for(Goal.EXTRACTOR, timeout)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
