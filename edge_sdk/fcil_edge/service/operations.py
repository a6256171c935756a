"""The API's operations. The routes and the OpenAPI description are both made from this table."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar, get_args, get_type_hints

from fcil_edge.async_device import AsyncDevice
from fcil_edge.device import Device
from fcil_edge.service import schemas
from fcil_edge.service.reading import Body
from fcil_edge.sync.threads import in_thread
from fcil_edge.teaching.results import Changed, Learned, Synced

_O = TypeVar("_O", bound=schemas.Options)
_EXTRACTOR_SECONDS = 30
"""How long a request waits for the extractor's download, which goes on afterwards."""


@dataclass(frozen=True)
class Call(Generic[_O]):
    """One request, read and checked. `images` are open files in memory."""

    async_device: AsyncDevice
    device_name: str
    options: _O
    images: list[Any]

    @property
    def device(self) -> Device:
        return self.async_device.device


async def learn(call: Call[schemas.Learn]) -> Learned:
    """Learn images. They are recognised here at once, and shared in the background."""
    return await call.async_device.learn(call.images, call.options.label, **_learning(call.options))


async def learn_features(call: Call[schemas.LearnFeatures]) -> Learned:
    """Learn feature vectors. Equal rows count once."""
    options = call.options
    return await call.async_device.learn_features(
        options.features, options.label, **_learning(options)
    )


def _learning(options: schemas.Learn) -> dict[str, Any]:
    return {"subject": options.subject, "private": options.private, "timeout": _EXTRACTOR_SECONDS}


async def correct(call: Call[schemas.Correct]) -> Changed:
    """Give learned images another label. Send the same bytes that were learned."""
    return await call.async_device.correct(
        call.images, call.options.label, timeout=_EXTRACTOR_SECONDS
    )


async def correct_features(call: Call[schemas.CorrectFeatures]) -> Changed:
    """Give learned vectors another label."""
    features, label = call.options.features, call.options.label
    return await call.async_device.correct_features(features, label, timeout=_EXTRACTOR_SECONDS)


async def unlearn(call: Call[schemas.Options]) -> Changed:
    """Take images back, here and from the fleet. Send the same bytes that were learned."""
    return await call.async_device.unlearn(call.images, timeout=_EXTRACTOR_SECONDS)


async def unlearn_features(call: Call[schemas.UnlearnFeatures]) -> Changed:
    """Take vectors back, here and from the fleet."""
    return await call.async_device.unlearn_features(
        call.options.features, timeout=_EXTRACTOR_SECONDS
    )


async def unlearn_class(call: Call[schemas.UnlearnClass]) -> Changed:
    """Take back all that this device taught of a class."""
    return await call.async_device.unlearn_class(call.options.label)


async def predict(call: Call[schemas.Predict]) -> schemas.Predicted:
    """Name one image. This never waits for the fleet."""
    (image,), options = call.images, call.options
    # A pooled thread, since AsyncDevice starts one for each call: see benchmarks/service.py.
    best = await asyncio.to_thread(call.device.predict, image, options.top, classes=options.classes)
    return schemas.Predicted.of(best)


async def predict_features(call: Call[schemas.PredictFeatures]) -> schemas.Predictions:
    """Name feature vectors."""
    features, top, classes = call.options.features, call.options.top, call.options.classes
    predictions = await asyncio.to_thread(
        call.device.predict_features, features, top, classes=classes
    )
    return schemas.Predictions([schemas.Predicted.of(best) for best in predictions])


async def progress(call: Call[schemas.Options]) -> schemas.ClassProgress:
    """For each class taught here: its views, how many more it needs, and whether it is shared."""
    return schemas.ClassProgress(await call.async_device.progress())


async def sync(call: Call[schemas.Sync]) -> Synced:
    """Share what can be shared, and wait for the fleet's head."""
    return await call.async_device.sync(call.options.timeout)


async def status(call: Call[schemas.Options]) -> schemas.Status:
    """The device's link, the classes that it can name, and where its images are."""
    device = call.device

    def read() -> schemas.Status:
        return schemas.Status(
            name=call.device_name,
            has_fleet=device.has_fleet,
            is_masked=device.is_masked,
            online=device.online,
            floor=device.floor,
            classes=device.classes,
            counts=device.counts,
            limits=schemas.Limits(),
        )

    return await in_thread(read, "fcil-call")


class Operation:
    """`run` gives it its name, its summary, and the types of its options and of its reply."""

    def __init__(
        self,
        method: Literal["GET", "POST"],
        run: Callable[[Call[Any]], Awaitable[object]],
        body: Body,
    ) -> None:
        self.method, self.run, self.body = method, run, body
        self.name, self.summary = run.__name__, run.__doc__ or ""
        self.path = "/v1/" + self.name.replace("_", "-")
        hints = get_type_hints(run)
        self.options: type[schemas.Options] = get_args(hints["call"])[0]
        self.reply: type = hints["return"]


OPERATIONS = (
    Operation("POST", learn, Body.IMAGES),
    Operation("POST", correct, Body.IMAGES),
    Operation("POST", unlearn, Body.IMAGES),
    Operation("POST", predict, Body.ONE_IMAGE),
    Operation("POST", learn_features, Body.JSON),
    Operation("POST", correct_features, Body.JSON),
    Operation("POST", unlearn_features, Body.JSON),
    Operation("POST", predict_features, Body.JSON),
    Operation("POST", unlearn_class, Body.JSON),
    Operation("POST", sync, Body.JSON),
    Operation("GET", progress, Body.NOTHING),
    Operation("GET", status, Body.NOTHING),
)
