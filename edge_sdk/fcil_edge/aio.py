"""`Device` for asyncio apps."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from fcil_edge.device import Device

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _in_thread(
    method: Callable[Concatenate[Device, _P], _T],
) -> Callable[Concatenate["AsyncDevice", _P], Coroutine[Any, Any, _T]]:
    async def call(self: "AsyncDevice", /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        return await asyncio.to_thread(method, self.device, *args, **kwargs)

    call.__doc__ = method.__doc__
    return call


class AsyncDevice:
    """Runs a device's blocking calls on a thread. Its properties are on `device`."""

    def __init__(self, device: Device) -> None:
        self.device = device

    learn = _in_thread(Device.learn)
    learn_features = _in_thread(Device.learn_features)
    share = _in_thread(Device.share)
    sync = _in_thread(Device.sync)
    predict = _in_thread(Device.predict)
    predict_features = _in_thread(Device.predict_features)
    close = _in_thread(Device.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
