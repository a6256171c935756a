"""What requests and replies hold. Their docstrings and types make the OpenAPI description."""

from typing import Annotated, Any, Self, TypeAlias

from msgspec import Meta, Struct

from fcil_edge.service import limits
from fcil_edge.storage.classes import Sharing
from fcil_edge.teaching.results import Addition, Progress, Synced
from fcil_learning.predicting.classifier import Prediction

Labels: TypeAlias = Annotated[
    str | int | list[str | int],
    Meta(description="One class name for all, or one for each, in order."),
]
Subject: TypeAlias = Annotated[
    str | None, Meta(description="All images with this text show one thing, and are one view.")
]
Private: TypeAlias = Annotated[
    bool, Meta(description="Use them on this device only. Nothing of them leaves it.")
]
Label: TypeAlias = Annotated[str, Meta(description="The class's name.")]
AdditionNumber: TypeAlias = Annotated[
    int, Meta(ge=1, description="As `learn` gave it in `addition`, or `additions` in `id`.")
]
Top: TypeAlias = Annotated[int, Meta(ge=1, description="How many labels `top` has at most.")]
Classes: TypeAlias = Annotated[str | list[str] | None, Meta(description="Choose among these only.")]
Rows: TypeAlias = Annotated[
    list[list[float] | float],
    Meta(min_length=1, description="Rows [N, dim], or one row, in the fleet's feature space."),
]
RegionEdges: TypeAlias = Annotated[
    str | list[float] | None,
    Meta(description="Use only this part: left,top,right,bottom as shares, such as 0.5,0,1,1."),
]
Seconds: TypeAlias = Annotated[float, Meta(ge=0, le=limits.SYNC_SECONDS, description="In seconds.")]


class CallOptions(Struct, forbid_unknown_fields=True):
    # An unknown option is refused, or a misspelt `private` would share the images.
    pass


class Learn(CallOptions):
    label: Labels
    subject: Subject = None
    private: Private = False
    addition: AdditionNumber | None = None
    more: Annotated[
        bool, Meta(description="Another call goes on with this addition, so do not share it yet.")
    ] = False


class LearnImages(Learn):
    region: RegionEdges = None


class LearnFeatures(Learn, kw_only=True):
    features: Rows


class Correct(CallOptions):
    label: Labels


class CorrectImages(Correct):
    region: RegionEdges = None


class CorrectFeatures(Correct):
    features: Rows


class UnlearnImages(CallOptions):
    region: RegionEdges = None


class UnlearnFeatures(CallOptions):
    features: Rows


class AddClass(CallOptions):
    label: Label


class UnlearnClass(CallOptions):
    label: Label
    keep_sharing: Annotated[
        bool, Meta(description="False also forgets that the class is private or open.")
    ] = True


class SetSharing(CallOptions):
    label: Label
    sharing: Sharing


class RenameClass(CallOptions):
    label: Label
    new_label: Annotated[str, Meta(description="Its new name, which may be another class's.")]


class Undo(CallOptions):
    addition: AdditionNumber


class Relabel(Undo):
    label: Label


class ListProgress(CallOptions):
    own_labels: Annotated[
        bool, Meta(description="List classes by the app's labels, and not by the fleet's names.")
    ] = False


class Predict(CallOptions):
    top: Top = 5
    classes: Classes = None


class PredictImage(Predict):
    region: RegionEdges = None


class PredictFeatures(Predict, kw_only=True):
    features: Rows


class Calibrate(CallOptions):
    rate: Annotated[
        float, Meta(description="The share of images like these that may be unknown.")
    ] = 0.05


class CalibrateImages(Calibrate):
    region: RegionEdges = None


class CalibrateFeatures(Calibrate, kw_only=True):
    features: Rows


class Sync(CallOptions):
    timeout: Seconds = 60


class LabelScore(Struct):
    label: str
    score: float


class Predicted(Struct):
    """The answer for one image.

    `score` is the probability of `label`, given that the image is of some known class.

    `unknown` says that it is probably of none. `novelty` is about how many standard deviations it
    is from a typical member of `label`. `top` has the best labels, best first.
    """

    label: str
    score: float
    unknown: bool
    novelty: float
    top: list[LabelScore]

    @classmethod
    def of(cls, best: Prediction) -> Self:
        top = [LabelScore(label, score) for label, score in best.top]
        return cls(best.label, best.score, best.unknown, best.novelty, top)


class Predictions(Struct):
    """One prediction for each row, in order."""

    predictions: list[Predicted]


class ClassProgress(Struct):
    """Each class that was taught on this device, by its name."""

    classes: dict[str, Progress]


class Additions(Struct):
    """The latest 1,000 additions, newest first."""

    additions: list[Addition]


class Done(Struct):
    """The call has no result."""


class PageLink(Struct):
    """The address of the camera page. It signs one tab in, within an hour."""

    link: str


class SignedIn(Struct):
    """The service's lasting token."""

    token: str


class RequestLimits(Struct):
    """The limits on one request."""

    upload_bytes: int = limits.UPLOAD_BYTES
    json_bytes: int = limits.JSON_BYTES
    images: int = limits.IMAGES


class ServiceStatus(Struct):
    """The state of the device.

    `classes` are the classes that it can predict, wherever they were taught.

    `floor` is the fewest views in a group that it shares. `counts` is what a sync would return if
    nothing changed. `epsilon` is the ε under which it shares, or null if it has agreed to share
    with no noise.
    """

    name: str
    has_fleet: bool
    has_extractor: bool
    is_masked: bool
    epsilon: float | None
    online: bool
    floor: int
    classes: list[str]
    counts: Synced
    limits: RequestLimits


class Failure(Struct, omit_defaults=True):
    """The reply to a request that failed.

    `error` is a fixed code, and `message` names the cause and the remedy.

    If only some images failed, `result` is the usual reply, and says what became of the others.
    """

    error: str
    message: str
    result: dict[str, Any] | None = None
