"""The aggregator's settings, and the TOML file that holds them."""

import difflib
import tomllib
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import msgspec
from msgspec import Meta

from fcil_aggregator.durations import seconds_of
from fcil_learning.methods import method_named
from fcil_learning.methods.base import Options
from fcil_proto import limits
from fcil_proto.errors import InputError
from fcil_proto.messages import Epsilon, GroupViews, Transform
from fcil_proto.vectors import vector_space_id

_Seconds: TypeAlias = Annotated[float, Meta(gt=0, le=limits.MAGNITUDE)]
_Share: TypeAlias = Annotated[float, Meta(gt=0, le=1)]
_Positive: TypeAlias = Annotated[int, Meta(ge=1, lt=2**31)]
_PATHS = ("extractor", "tls_cert", "tls_key", "tls_ca", "public")


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """The aggregator's settings, which `aggregator serve --config FILE.toml` reads.

    Options on the command line override the file, and its paths are relative to it. A setting
    with no value is left to the fleet or to its method.
    """

    listen: str = "127.0.0.1:8765"
    """Where the aggregator listens.

    `0.0.0.0:8765` lets other machines in, and `[::]` takes IPv6 and IPv4.
    """
    address: str | None = None
    """Where devices reach the aggregator, if that differs from `listen`.

    Join codes carry this address.
    """
    monitor: str = "127.0.0.1:0"
    """Where `/healthz`, `/metrics` and the status page are. A free port is kept across restarts."""
    extractor: str | None = None
    """The extractor file, which is needed the first time only."""
    features: Annotated[int, Meta(ge=1, le=limits.FEATURES)] | None = None
    """For a fleet of plain vectors, their length, in place of `extractor`. It cannot change."""
    space: str | None = None
    """For a fleet of plain vectors, the name of their embedding. It cannot change."""
    database: str | None = None
    """A PostgreSQL URL. With none, the state is in SQLite, in the state folder."""

    tls: bool = True
    """Whether to use TLS.

    False is for a reverse proxy on this machine. It needs a loopback `listen`, and the proxy's
    `wss://` URL as `address`.
    """
    tls_cert: str | None = None
    """Your own certificate, in place of a generated one. It is read again when its files change,
    and the last good pair stays until another loads."""
    tls_key: str | None = None
    """The key of `tls_cert`."""
    tls_ca: str | None = None
    """The authorities that join codes tell devices to trust. With your own certificate and no
    `tls_ca`, devices use their system's."""

    helper: str | None = None
    """A code from `aggregator helper pair`, which makes a new fleet a masked one."""
    epsilon: Epsilon | None = None
    """The ε of a new masked fleet, for differential privacy. It cannot change."""
    public: str | None = None
    """With `epsilon`, a folder of public images, or a .npy file of their features."""
    batch_views: GroupViews | None = None
    """The fewest views in a masked batch. The default is the helper's least, or more with an ε."""

    method: str | None = None
    """How heads are learned: `fclpf-warm` unless you name another. It cannot change."""
    transform: Transform | None = None
    """`"sqrt-l2"` or `"none"`, in place of the method's choice. It cannot change."""
    seed: Annotated[int, Meta(ge=0)] = 0
    """The seed for sampling devices."""
    groups: Annotated[int, Meta(ge=1, le=limits.GROUPS)] | None = None
    """The most groups of a class in one contribution, in place of the method's choice."""
    defence: bool = True
    """Whether to bound each device's influence, and to set aside data that looks wrong."""
    max_age: str | None = None
    """A time such as `"90d"`, after which groups are left out of heads. Each class keeps its
    newest views."""
    training: bool = True
    """Whether to train the discriminant further on pseudo features."""
    rounds: _Positive | None = None
    """The most rounds in a task, in place of the method's. With `fclpf-warm` it counts
    scorings, up to 2."""
    round_fraction: _Share | None = None
    """The share of devices in a round, in place of the method's."""
    round_devices: _Positive = 100
    """The most devices in a round."""
    epochs: Annotated[int, Meta(ge=1, le=1000)] = 10
    """Local epochs in a round of the paper's methods."""
    components: _Positive | None = None
    """How many principal components `fclpf` keeps. The default is all."""
    proximal: Annotated[float, Meta(ge=0, le=10)] = 0.01
    """The weight of the proximal term of `fedprox`."""

    manual_tasks: bool = False
    """Whether only `aggregator task close` closes a task."""
    task_quorum: _Share = 0.8
    """A task closes when this share of the online devices has sent all that it has."""
    task_quiet: _Seconds = 2.0
    """A task closes when no data has come for this many seconds, if `task_spacing` has passed."""
    task_spacing: _Seconds = 10.0
    """The least seconds after the last task before quiet closes the next."""
    task_deadline: _Seconds = 30.0
    """A task closes this many seconds after it opened, at the latest."""
    round_deadline: _Seconds | None = None
    """Seconds for an answer, from when bytes last moved: 15, or 60 for the paper's methods. A
    round ends one deadline after half of its devices have answered, and after three at most."""
    rounds_time: _Seconds = 20.0
    """Seconds after which the default method asks for no second scoring."""
    network_deadline: _Seconds = 3600.0
    """Seconds for a round of whole-network training."""

    heartbeat: Annotated[float, Meta(gt=0, le=3600)] = 30.0
    """Seconds between signs of life. A link that is silent for three of these is dropped."""
    max_classes: Annotated[int, Meta(ge=1, le=limits.CLASSES)] = 2000
    """The most classes in the fleet."""
    device_classes: _Positive | None = None
    """The most new classes from one device and its copies. The default is three quarters of the
    room that the others have left, and at least 16."""
    device_bytes: Annotated[int, Meta(ge=1, lt=2**62)] = 1_000_000_000
    """The most bytes that one device and its copies may store. Past it, they can only withdraw."""
    max_strangers: _Positive = 1024
    """The most connections that are not yet admitted."""
    max_transfers: _Positive = 128
    """The most downloads that begin at once."""
    request_rate: Annotated[float, Meta(gt=0)] = 50.0
    """The most requests a second from one device. Each 16 KiB counts as one more."""

    @property
    def max_age_seconds(self) -> float | None:
        return None if self.max_age is None else seconds_of(self.max_age)

    def options(self) -> Options:
        """Return the settings that bear on learning."""
        return Options(**{field.name: getattr(self, field.name) for field in fields(Options)})


def make_settings(values: dict[str, Any], source: str = "The settings") -> Settings:
    """Check `values`. `source` names them in an error."""
    for key in values.keys() - set(Settings.__struct_fields__):
        raise InputError(f"{source}: {key!r} is not a setting. {_hint(key)}")
    try:
        if values.get("max_age") is not None:
            seconds_of(values["max_age"])
    except InputError as error:
        raise InputError(f"{source}: for max_age, {error}.") from None
    try:
        settings = msgspec.convert(values, Settings)
    except msgspec.ValidationError as error:
        raise InputError(f"{source}: {error}. See docs/reference/settings.md.") from None
    try:
        if settings.method is not None:
            method_named(settings.method)
        if settings.space is not None:
            vector_space_id(settings.space)
    except InputError as error:
        raise type(error)(f"{source}: {error}") from error
    return settings


def _hint(key: str) -> str:
    if similar := difflib.get_close_matches(key.lower(), Settings.__struct_fields__, 1, 0.75):
        return f"Did you mean {similar[0]!r}?"
    if any(word in key.lower() for word in ("mask", "priva", "secure", "noise")):
        return (
            "A fleet is masked by `helper`, a code from `aggregator helper pair`, and `epsilon` "
            "adds noise. See docs/guides/mask.md."
        )
    return "docs/reference/settings.md lists the keys."


def read_values(file: Path) -> dict[str, Any]:
    """Return the checked content of a TOML file. Its paths are relative to the file."""
    try:
        values = tomllib.loads(file.read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{file} is not TOML in UTF-8: {error}.") from None
    make_settings(values, str(file))
    for key in _PATHS:
        if values.get(key) == "":  # It would stand for the file's folder, with all that is in it.
            raise InputError(f"{file}: {key} is empty. Give a path, or leave the line out.")
    paths = {
        key: str(file.parent / Path(values[key]).expanduser()) for key in _PATHS if key in values
    }
    return values | paths
