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
    """docs/serving.md describes each. None leaves the choice to the fleet or to its method."""

    listen: str = "127.0.0.1:8765"
    address: str | None = None
    monitor: str = "127.0.0.1:0"
    extractor: str | None = None
    features: Annotated[int, Meta(ge=1, le=limits.FEATURES)] | None = None
    space: str | None = None
    database: str | None = None

    tls: bool = True
    tls_cert: str | None = None
    tls_key: str | None = None
    tls_ca: str | None = None

    helper: str | None = None
    epsilon: Epsilon | None = None
    public: str | None = None
    batch_views: GroupViews | None = None

    method: str | None = None
    transform: Transform | None = None
    seed: Annotated[int, Meta(ge=0)] = 0
    groups: Annotated[int, Meta(ge=1, le=limits.GROUPS)] | None = None
    defence: bool = True
    max_age: str | None = None
    training: bool = True
    rounds: _Positive | None = None
    round_fraction: _Share | None = None
    round_devices: _Positive = 100
    epochs: Annotated[int, Meta(ge=1, le=1000)] = 10
    components: _Positive | None = None
    proximal: Annotated[float, Meta(ge=0, le=10)] = 0.01

    manual_tasks: bool = False
    task_quorum: _Share = 0.8
    task_quiet: _Seconds = 2.0
    task_spacing: _Seconds = 10.0
    task_deadline: _Seconds = 30.0
    round_deadline: _Seconds | None = None
    rounds_time: _Seconds = 20.0
    network_deadline: _Seconds = 3600.0

    heartbeat: Annotated[float, Meta(gt=0, le=3600)] = 30.0
    max_classes: Annotated[int, Meta(ge=1, le=limits.CLASSES)] = 2000
    device_classes: _Positive | None = None
    device_bytes: Annotated[int, Meta(ge=1, lt=2**62)] = 10**9
    max_strangers: _Positive = 1024
    max_transfers: _Positive = 128
    request_rate: Annotated[float, Meta(gt=0)] = 50.0

    @property
    def max_age_seconds(self) -> float | None:
        return None if self.max_age is None else seconds_of(self.max_age)

    def options(self) -> Options:
        """Those that bear on learning."""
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
        raise InputError(f"{source}: {error}. See docs/serving.md.") from None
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
            "adds noise. See docs/privacy.md."
        )
    return "docs/serving.md lists the keys."


def read_values(file: Path) -> dict[str, Any]:
    """The checked content of a TOML file. Its paths are relative to the file."""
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
