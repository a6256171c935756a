"""What the SDK's methods return."""

from dataclasses import dataclass, field

from fcil_edge.storage.classes import Sharing
from fcil_proto.errors import ImageError


@dataclass(frozen=True)
class Doubt:
    """An image whose label the head strongly disagrees with.

    Attributes:
        index: The image's position in the call of `learn`.
        label: The label that the image was given.
        looks_like: The class that the head takes the image for.
    """

    index: int
    label: str
    looks_like: str


@dataclass
class Learned:
    """What a call of `learn` did.

    Attributes:
        learned: How many images were new.
        duplicates: How many images had been learned before.
        failed: A message for each image that was not learned.
        similar: How many of `learned` were merged into another's view.
        doubted: A `Doubt` for each new image whose label the head strongly disagrees with.
        addition: The number by which the new images can be undone or relabelled, or None if the
            call brought none and named no addition.
    """

    learned: int = 0
    duplicates: int = 0
    failed: list[str] = field(default_factory=list)
    similar: int = 0
    doubted: list[Doubt] = field(default_factory=list)
    addition: int | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Addition:
    """The images that one call of `learn` first brought, or several calls that named it.

    Attributes:
        id: The addition's number, as `Learned.addition` gave it.
        label: The class that most of its images have now.
        images: How many images it has.
        time: When it began, in seconds since 1970.
        labels: The classes of all its images, as the app named them.
        others_withdrawn: How many other images would leave the fleet if it were undone or
            relabelled.
        other_views_withdrawn: In a masked fleet, how many views of other pieces would leave too.
    """

    id: int
    label: str
    images: int
    time: float
    labels: tuple[str, ...]
    others_withdrawn: int = 0
    other_views_withdrawn: int = 0


@dataclass(frozen=True)
class SharingSet:
    """What a call of `set_sharing` did.

    Attributes:
        sharing: The class's sharing now.
        shared: How many of the class's images the fleet has. They stay there until they are
            unlearned.
        made_private: How many of its images had not been shared, and now never are.
    """

    sharing: Sharing
    shared: int
    made_private: int = 0


@dataclass(frozen=True)
class Calibrated:
    """What a call of `calibrate` found.

    Attributes:
        images: How many images the call was given.
        unknown_before: How many of the images were `unknown` until now.
        unknown: How many of the images are `unknown` with the new limit.
    """

    images: int
    unknown_before: int
    unknown: int


@dataclass
class Changed:
    """What a call that relabels or unlearns images did.

    Attributes:
        changed: How many images were relabelled or unlearned.
        unchanged: How many images had the label already.
        unknown: How many images were never learned here, or were unlearned before.
        others_withdrawn: How many other images left the fleet, since they were in one group with a
            changed one. This device's own head keeps them.
        failed: A message for each image that could not be changed.
        other_views_withdrawn: In a masked fleet, how many views of other pieces, most of them other
            devices', leave since they are in the same batches. The count is as of the last sync.
    """

    changed: int = 0
    unchanged: int = 0
    unknown: int = 0
    others_withdrawn: int = 0
    failed: list[str] = field(default_factory=list)
    other_views_withdrawn: int = 0


class LearnError(ImageError):
    """The error for a call in which some images were not learned.

    All the others were learned, as `result`, a `Learned`, tells.
    """

    def __init__(self, result: Learned) -> None:
        super().__init__(f"{_first_of(result.failed)} The other {result.learned} were learned.")
        self.result = result


class ChangeError(ImageError):
    """The error for a call in which some images were not corrected or unlearned.

    All the others were changed, as `result`, a `Changed`, tells.
    """

    def __init__(self, result: Changed) -> None:
        super().__init__(f"{_first_of(result.failed)} The other {result.changed} were changed.")
        self.result = result


def _first_of(messages: list[str]) -> str:
    return messages[0] + (f" (and {len(messages) - 1} more)" if len(messages) > 1 else "")


@dataclass(frozen=True)
class LeftOut:
    """Images of the class `name` that this device offered, and that the fleet's head lacks.

    | Reason | Meaning | In the own head |
    |---|---|---|
    | `removed`, `dropped`, `blocked` | The operator took them out | No |
    | `expired` | They are older than the fleet's `max_age` | No |
    | `disputed`, `harmful` | They were set aside, and look like the class in `detail` | Yes |
    | `no_room`, `full` | A limit on classes is reached. They are offered again later | Yes |
    | `pin`, `rollback` | The operator has put an earlier head in force | Yes |
    | `untrained` | The method needs rounds, and no device has taken part yet | Yes |
    | `extractor` | This device cannot run the fleet's new extractor | Yes |
    | `unfilled` | Masked: too few devices have taught the class since its last batch | Yes |
    | `helper` | Masked: the helper is out of reach, or has not approved the terms | Yes |
    | `refused` | Masked: the helper does not admit the device's code. Give it a new one | Yes |
    | `impossible` | Masked: some device in the same batch sent garbage | Yes |
    | `withdrawn` | Masked: another piece of the batch was taken back or dropped | Yes |

    Attributes:
        name: The class.
        reason: One of the reasons above.
        images: How many images the head lacks for that reason.
        detail: The class that images which were set aside look like, or why there was no room.
    """

    name: str
    reason: str
    images: int
    detail: str = ""


@dataclass(frozen=True)
class Withdrawal:
    """Images that were taken back from the class `name`, and that the fleet may still have.

    `images` is how many there are.
    """

    name: str
    images: int


@dataclass(frozen=True)
class Left:
    """What a call of `leave` did.

    Attributes:
        shared: How many of this device's images the fleet keeps.
        withdrawn: How many images were taken back from the fleet, with `withdraw=True`.
        withdrawing: What had been taken back here, and that the fleet still has, since the fleet
            could not be reached. It goes if the device returns, or if the operator runs `forget`.
    """

    shared: int
    withdrawn: int = 0
    withdrawing: tuple[Withdrawal, ...] = ()


@dataclass(frozen=True)
class Synced:
    """Where this device's images are.

    Attributes:
        shared: How many images the fleet has.
        held: How many images wait for a link, for their class to reach the floor, or for room.
        classes: How many classes the fleet's head has.
        local: How many images stay here: private ones, repeats of shared views, and withdrawn ones.
        held_back: Why the head in force is not the newest, or empty: `pin`, `rollback`, `untrained`
            if no device has trained on the newest images, or `extractor` if this device cannot run
            the fleet's new one.
        left_out: What the fleet's head lacks of all that was offered, and why.
        withdrawing: What was taken back here, and waits for a link to leave the fleet.
    """

    shared: int
    held: int
    classes: int
    local: int = 0
    held_back: str = ""
    left_out: tuple[LeftOut, ...] = ()
    withdrawing: tuple[Withdrawal, ...] = ()


@dataclass(frozen=True)
class Progress:
    """How far one class has got.

    Attributes:
        views: How many views the class has on this device, shared or not.
        needed: How many more distinct views it needs before it can be shared. It is 0 if the class
            is private.
        shared: Whether the fleet has any of it from this device.
        images: How many images are in those views.
        shared_views: How many of the views the fleet has.
        held_views: How many of the views wait to be shared. The rest stay on this device.
        left_out: What the fleet's head lacks of this class, and why, as in `Synced`.
        sharing: The class's sharing: `private`, `blended` or `open`.
        fleet_name: What the fleet calls the class, if that is not the name that it is listed by.
        learn_again: How many of its images the app should learn again, or replace with new ones,
            since they have no features under the fleet's newest extractor.
        blocked: Whether the operator keeps the class out. This device then does not predict it
            either, unless its sharing is `private`.
    """

    views: int
    needed: int
    shared: bool
    images: int
    shared_views: int
    held_views: int
    left_out: tuple[LeftOut, ...] = ()
    sharing: Sharing = "blended"
    fleet_name: str = ""
    learn_again: int = 0
    blocked: bool = False
