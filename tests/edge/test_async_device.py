import asyncio
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from device_support import images
from fcil_edge import AsyncDevice, Device, SyncTimeoutError
from support import eventually


def test_it_has_every_method_of_a_device():
    methods = {name for name in dir(Device) if callable(getattr(Device, name)) and name[0] != "_"}
    coroutines = {n for n in methods if inspect.iscoroutinefunction(getattr(AsyncDevice, n, None))}
    assert methods - coroutines == {"extractor", "watch"}  # `watch` is for `async for`.
    assert inspect.signature(AsyncDevice.watch).parameters.keys() == (
        inspect.signature(Device.watch).parameters.keys()
    )


def test_an_app_teaches_corrects_and_predicts(fcil_fleet, state):
    async def app():
        async with AsyncDevice(Device(state, fcil_fleet.operator.invite())) as device:
            await asyncio.gather(*(device.learn(images(n, 5), n) for n in ("cat", "dog", "owl")))
            assert (await device.share()).shared == 15
            assert (await device.correct(images("dog", 5), "wolf")).changed == 5
            assert (await device.unlearn_class("owl")).changed == 5
            assert list(await device.progress()) == ["cat", "wolf"]
            assert (await device.sync()).classes == 2
            assert (await device.predict(images("dog", 1, 1)[0])).label == "wolf"
            assert [best.label for best in await device.predict_all(images("cat", 1))] == ["cat"]

    asyncio.run(app())


class Refusing(ThreadPoolExecutor):
    def submit(self, *arguments, **options):
        raise AssertionError("the app's executor was used")


def test_cancelling_ends_the_wait_and_the_apps_executor_is_not_used(fcil_fleet, state):
    fcil_fleet.teach(0, "cat")
    fcil_fleet.cut(0)
    code = fcil_fleet.operator.invite(fcil_fleet.wires[0].address)

    async def app():
        asyncio.get_running_loop().set_default_executor(Refusing())
        device = AsyncDevice(fcil_fleet[0])
        async with AsyncDevice(Device(state, code)) as without_extractor:
            calls = [device.sync(None) for _ in range(40)]
            calls += [without_extractor.learn(images("cat", 1), "cat") for _ in range(40)]
            waiting = list(map(asyncio.ensure_future, calls))
            assert (await device.predict(images("cat", 1)[0])).label == "cat"
            with pytest.raises(SyncTimeoutError, match="cannot be reached"):
                await device.sync(0.1)
            for call in waiting:
                call.cancel()
            await asyncio.wait(waiting)
            assert all(call.cancelled() for call in waiting)
            eventually(lambda: all(thread.name != "fcil-call" for thread in threading.enumerate()))
        await device.close()

    asyncio.run(app())
