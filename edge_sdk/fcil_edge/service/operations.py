"""The API's operations. The routes and the OpenAPI description are both made from this table."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar, get_args, get_type_hints

from aiohttp import web

from fcil_edge.async_device import AsyncDevice
from fcil_edge.device import Device
from fcil_edge.service import schemas
from fcil_edge.service.access import Access
from fcil_edge.service.reading import Body
from fcil_edge.sync.threads import in_thread
from fcil_edge.teaching.results import Calibrated, Changed, Learned, SharingSet, Synced
from fcil_proto.errors import InputError

_O = TypeVar("_O", bound=schemas.CallOptions)
_EXTRACTOR_SECONDS = 30
"""How long a request waits for the extractor's download, which goes on afterwards."""


@dataclass(frozen=True)
class ServiceCall(Generic[_O]):
    """One request, read and checked. `images` are open files in memory."""

    async_device: AsyncDevice
    request: web.Request
    access: Access
    options: _O
    images: list[Any]

    @property
    def device(self) -> Device:
        return self.async_device.device


async def learn(call: ServiceCall[schemas.LearnImages]) -> Learned:
    """Learn images or video files. They are recognised at once, and shared in the background."""
    options = call.options
    return await call.async_device.learn(
        call.images, options.label, region=_edges(options.region), **_learning(options)
    )


async def learn_features(call: ServiceCall[schemas.LearnFeatures]) -> Learned:
    """Learn feature vectors. Equal rows count once."""
    options = call.options
    return await call.async_device.learn_features(
        options.features, options.label, **_learning(options)
    )


def _learning(options: schemas.Learn) -> dict[str, Any]:
    return {
        "subject": options.subject,
        "private": options.private,
        "addition": options.addition,
        "more": options.more,
        "timeout": _EXTRACTOR_SECONDS,
    }


def _edges(region: str | list[float] | None) -> list[float] | None:
    """Return a region's edges.

    A query gives them as one text with commas, or as a repeated field.
    """
    try:
        return list(map(float, region.split(","))) if isinstance(region, str) else region
    except ValueError:
        raise InputError("region must be four numbers, such as 0.5,0,1,1.") from None


async def correct(call: ServiceCall[schemas.CorrectImages]) -> Changed:
    """Give learned images another label. Send the same bytes that were learned."""
    return await call.async_device.correct(
        call.images,
        call.options.label,
        region=_edges(call.options.region),
        timeout=_EXTRACTOR_SECONDS,
    )


async def correct_features(call: ServiceCall[schemas.CorrectFeatures]) -> Changed:
    """Give learned vectors another label."""
    features, label = call.options.features, call.options.label
    return await call.async_device.correct_features(features, label, timeout=_EXTRACTOR_SECONDS)


async def unlearn(call: ServiceCall[schemas.UnlearnImages]) -> Changed:
    """Take images back, here and from the fleet. Send the same bytes that were learned."""
    return await call.async_device.unlearn(
        call.images, region=_edges(call.options.region), timeout=_EXTRACTOR_SECONDS
    )


async def unlearn_features(call: ServiceCall[schemas.UnlearnFeatures]) -> Changed:
    """Take vectors back, here and from the fleet."""
    return await call.async_device.unlearn_features(
        call.options.features, timeout=_EXTRACTOR_SECONDS
    )


async def unlearn_class(call: ServiceCall[schemas.UnlearnClass]) -> Changed:
    """Take back all that this device taught of a class."""
    options = call.options
    return await call.async_device.unlearn_class(options.label, keep_sharing=options.keep_sharing)


async def add_class(call: ServiceCall[schemas.AddClass]) -> schemas.Done:
    """Have `progress` list a class even while it has no image. A known one keeps its sharing."""
    await call.async_device.add_class(call.options.label)
    return schemas.Done()


async def set_sharing(call: ServiceCall[schemas.SetSharing]) -> SharingSet:
    """Choose what may leave the device of a class: nothing, means of views, or each view."""
    return await call.async_device.set_sharing(call.options.label, call.options.sharing)


async def rename_class(call: ServiceCall[schemas.RenameClass]) -> Changed:
    """Give all of this device's images of a class another label, whether shared or not."""
    return await call.async_device.rename_class(call.options.label, call.options.new_label)


async def additions(call: ServiceCall[schemas.CallOptions]) -> schemas.Additions:
    """What each of the latest calls of `learn` brought, and what would leave the fleet with it."""
    return schemas.Additions(await call.async_device.additions())


async def undo(call: ServiceCall[schemas.Undo]) -> Changed:
    """Take an addition back, here and from the fleet. It needs none of the images."""
    return await call.async_device.undo(call.options.addition)


async def relabel(call: ServiceCall[schemas.Relabel]) -> Changed:
    """Give all of an addition's images another label. It needs none of the images."""
    return await call.async_device.relabel(call.options.addition, call.options.label)


async def predict(call: ServiceCall[schemas.PredictImage]) -> schemas.Predicted:
    """Name one image. This never waits for the fleet."""
    (image,), options = call.images, call.options
    # A pooled thread, since AsyncDevice starts one for each call: see benchmarks/service.py.
    best = await asyncio.to_thread(
        call.device.predict,
        image,
        options.top,
        classes=options.classes,
        region=_edges(options.region),
    )
    return schemas.Predicted.of(best)


async def predict_features(call: ServiceCall[schemas.PredictFeatures]) -> schemas.Predictions:
    """Name feature vectors."""
    features, top, classes = call.options.features, call.options.top, call.options.classes
    predictions = await asyncio.to_thread(
        call.device.predict_features, features, top, classes=classes
    )
    return schemas.Predictions([schemas.Predicted.of(best) for best in predictions])


async def calibrate(call: ServiceCall[schemas.CalibrateImages]) -> Calibrated:
    """Set this site's limit for `unknown`, from images of known classes. Nothing is learned."""
    return await call.async_device.calibrate(
        call.images, call.options.rate, region=_edges(call.options.region)
    )


async def calibrate_features(call: ServiceCall[schemas.CalibrateFeatures]) -> Calibrated:
    """Set this site's limit for `unknown`, from vectors of known classes."""
    return await call.async_device.calibrate_features(call.options.features, call.options.rate)


async def progress(call: ServiceCall[schemas.ListProgress]) -> schemas.ClassProgress:
    """For each class taught here: its sharing, its views, and how many more it needs."""
    own_labels = call.options.own_labels
    return schemas.ClassProgress(await call.async_device.progress(own_labels=own_labels))


async def sync(call: ServiceCall[schemas.Sync]) -> Synced:
    """Share what can be shared, and wait for the fleet's head."""
    return await call.async_device.sync(call.options.timeout)


async def status(call: ServiceCall[schemas.CallOptions]) -> schemas.ServiceStatus:
    """The device's link, the classes that it can name, and where its images are."""
    device = call.device

    def read() -> schemas.ServiceStatus:
        return schemas.ServiceStatus(
            name=device.name,
            has_fleet=device.has_fleet,
            has_extractor=device.has_extractor,
            is_masked=device.is_masked,
            epsilon=device.epsilon,
            online=device.online,
            floor=device.floor,
            classes=device.classes,
            counts=device.counts,
            limits=schemas.RequestLimits(),
        )

    return await in_thread(read, "fcil-call")


async def page_link(call: ServiceCall[schemas.CallOptions]) -> schemas.PageLink:
    """Make a link to the camera page that works once, so that no browser keeps the token."""
    return schemas.PageLink(call.access.page_link(str(call.request.url.origin())))


async def sign_in(call: ServiceCall[schemas.CallOptions]) -> schemas.SignedIn:
    """Get the token. If the caller sent the code of a page link, that code works no more."""
    call.access.spend_code(call.request.headers)
    return schemas.SignedIn(call.access.token)


class Operation:
    """One operation of the API.

    `run` gives it its name, its summary, and the types of its options and of its reply.
    """

    def __init__(
        self,
        method: Literal["GET", "POST"],
        run: Callable[[ServiceCall[Any]], Awaitable[object]],
        body: Body,
    ) -> None:
        self.method, self.run, self.body = method, run, body
        self.name, self.summary = run.__name__, run.__doc__ or ""
        self.path = "/v1/" + self.name.replace("_", "-")
        hints = get_type_hints(run)
        self.options: type[schemas.CallOptions] = get_args(hints["call"])[0]
        self.reply: type = hints["return"]


OPERATIONS = (
    Operation("POST", learn, Body.IMAGES),
    Operation("POST", correct, Body.IMAGES),
    Operation("POST", unlearn, Body.IMAGES),
    Operation("POST", predict, Body.ONE_IMAGE),
    Operation("POST", calibrate, Body.IMAGES),
    Operation("POST", calibrate_features, Body.JSON),
    Operation("POST", learn_features, Body.JSON),
    Operation("POST", correct_features, Body.JSON),
    Operation("POST", unlearn_features, Body.JSON),
    Operation("POST", predict_features, Body.JSON),
    Operation("POST", unlearn_class, Body.JSON),
    Operation("POST", add_class, Body.JSON),
    Operation("POST", set_sharing, Body.JSON),
    Operation("POST", rename_class, Body.JSON),
    Operation("POST", undo, Body.JSON),
    Operation("POST", relabel, Body.JSON),
    Operation("POST", sync, Body.JSON),
    Operation("POST", page_link, Body.NOTHING),
    Operation("POST", sign_in, Body.NOTHING),
    Operation("GET", additions, Body.NOTHING),
    Operation("GET", progress, Body.NOTHING),
    Operation("GET", status, Body.NOTHING),
)
