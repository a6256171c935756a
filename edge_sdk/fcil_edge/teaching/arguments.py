"""Checks of what an app passes to the SDK. Each raises InputError."""

import math
import numbers
import os
import threading
from collections.abc import Iterable, Iterator, KeysView, Mapping, Sequence, Set, Sized
from itertools import repeat
from pathlib import Path
from typing import Any, TypeVar, cast, get_args

import numpy as np

from fcil_edge.inference.extractor import Extractor
from fcil_edge.inference.images import ImageSource, as_images, is_single_image
from fcil_edge.inference.providers import Provider
from fcil_edge.inference.region import Region, in_region
from fcil_edge.storage.classes import SHARINGS, Sharing
from fcil_edge.storage.extractor_cache import ExtractorSource
from fcil_edge.teaching.results import Addition
from fcil_edge.teaching.tables import Columns, Rows, read_table
from fcil_proto import limits
from fcil_proto.arrays import Floats
from fcil_proto.errors import InputError
from fcil_proto.names import clean_name

_T = TypeVar("_T")
_SUBJECT_LENGTH = 1000
_MOST_THREADS = 1024


def whole_number(name: str, value: object, least: int, most: float = math.inf) -> int:
    if isinstance(value, numbers.Integral) and least <= int(value) <= most:
        return int(value)
    span = f"from {least} up" if most == math.inf else f"from {least} to {most:,}"
    raise InputError(f"{name} must be a whole number {span}, not {_shown(value)}.")


def seconds(name: str, value: object) -> float:
    """Return `value` as a number of seconds from 0 up. Infinity is allowed."""
    if isinstance(value, numbers.Real) and not value < 0 and value == value:
        return float(value) if value < threading.TIMEOUT_MAX else math.inf
    raise InputError(f"{name} must be a number of seconds from 0 up, not {_shown(value)}.")


def time_limit(value: object) -> float | None:
    """Return a `timeout` in seconds, or None for no limit."""
    limit = math.inf if value is None else seconds("timeout", value)
    return None if limit == math.inf else limit


def frame_rate(value: object) -> float:
    if isinstance(value, numbers.Real) and not value < 1e-6 and value <= 10**6:
        return float(value)
    raise InputError(f"fps must be a number of frames a second above 0, not {_shown(value)}.")


def steady_seconds(value: object) -> float:
    if isinstance(value, numbers.Real) and not value < 0.1 and value <= 10:
        return float(value)
    raise InputError(f"steady must be from 0.1 to 10 seconds, not {_shown(value)}.")


def region(value: Any) -> Region | None:
    if value is None:
        return None
    edges = value.tolist() if isinstance(value, np.ndarray) else value
    if isinstance(edges, Sequence) and len(edges) == 4 and all(map(_is_share, edges)):
        chosen = Region(*(abs(float(edge)) for edge in edges))  # -0.0 would give another hash.
        if chosen.left < chosen.right and chosen.top < chosen.bottom:
            return chosen
    raise InputError(
        "region must be left, top, right and bottom, as shares of the image from 0 to 1, with left "
        "before right and top before bottom. The right half is (0.5, 0, 1, 1)."
    )


def images(given: object, part: object, bgr: object) -> Iterator[ImageSource]:
    """Yield one image or an iterable of them, lazily, each cut to the region `part`."""
    chosen = region(part)
    return (in_region(image, chosen) for image in as_images(given, bgr=flag("bgr", bgr)))


def _is_share(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not value < 0 and bool(value <= 1)


def flag(name: str, value: object) -> bool:
    if isinstance(value, bool | np.bool_) or (isinstance(value, int) and value in (0, 1)):
        return bool(value)
    raise InputError(f"{name} must be True or False, not {_shown(value)}.")


def optional(name: str, value: _T | None, kind: Any, described: str) -> _T | None:
    if value is None or isinstance(value, kind):
        return value
    raise InputError(f"{name} must be {described}, not {type(value).__name__}.")


def path(name: str, value: object) -> Path:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or "\0" in text:
        raise InputError(f"{name} must be a path, not {_shown(value)}.")
    return Path(text)


def extractor_sources(value: Any) -> list[ExtractorSource]:
    if value is None:
        return []
    sources = list(value) if isinstance(value, list | tuple) else [value]
    for source in sources:
        if not isinstance(source, Extractor):
            path("extractor", source)
    return sources


def runtime(threads: object, provider: Any) -> tuple[int, Provider]:
    if not isinstance(provider, str) or provider not in get_args(Provider):
        choices = " or ".join(map(repr, get_args(Provider)))
        raise InputError(f"The provider must be {choices}, not {_shown(provider)}.")
    return whole_number("threads", threads, 1, _MOST_THREADS), cast(Provider, provider)


def device_name(value: object) -> str:
    if not isinstance(value, str) or len(value) > 100 or not value.isprintable():
        raise InputError("A device's name is at most 100 printable characters.")
    return str(value)


def subject(value: object) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str) or not 0 < len(value) <= _SUBJECT_LENGTH:
        raise InputError(
            f"subject must be text of 1 to {_SUBJECT_LENGTH} characters, not {_shown(value)}."
        )
    return value.encode(errors="backslashreplace").decode()


def sharing(value: Any) -> Sharing:
    if not isinstance(value, str) or value not in SHARINGS:
        choices = ", ".join(map(repr, SHARINGS))
        raise InputError(f"sharing must be one of {choices}, not {_shown(value)}.")
    return SHARINGS[SHARINGS.index(value)]


def addition(value: object) -> int:
    """Return the number of an addition, given as a number or as an `Addition`."""
    if value is None:
        raise InputError("addition is None, as it is after a call that learned no new image.")
    return whole_number("addition", value.id if isinstance(value, Addition) else value, 1, 2**62)


def class_list(value: object) -> list[str] | None:
    """Return the `classes` argument of a prediction as a list of clean names, or None."""
    if value is None:
        return None
    if isinstance(value, Iterable) and not _is_one_label(value):
        return [clean_name(name) for name in value]
    return [clean_name(value)]


def count_of(images: object) -> int | None:
    """Return how many images there are, if that is known before they are read."""
    if is_single_image(images):
        return 1
    return len(images) if isinstance(images, Sized) else None


def label_names(labels: Any, items: object, count: int | None) -> Iterator[str]:
    """Return a class's name for each of `count` items.

    Labels in a list are all checked beforehand.
    """
    if not isinstance(labels, Iterable) or _is_one_label(labels):
        return repeat(clean_name(labels))
    for role, given in ("labels", labels), ("images", items):
        if isinstance(given, Set) and not isinstance(given, KeysView):
            raise InputError(
                f"The {role} are a {type(given).__name__}, which has no order, so images and "
                "labels cannot be matched. Give lists."
            )
    if isinstance(labels, Mapping) or hasattr(labels, "columns"):
        raise InputError(
            f"The labels are a {type(labels).__name__}. Give one label, or a list with one for "
            "each image. For a dict from image to label, pass its keys() and its values()."
        )
    if not isinstance(labels, Sized):
        return _endless(map(clean_name, labels))
    if count is not None and count != len(labels):
        raise InputError(f"There are {count} images but {len(labels)} labels.")
    return _endless([clean_name(label) for label in labels])


def _is_one_label(value: object) -> bool:
    return isinstance(value, str | bytes) or getattr(value, "ndim", None) == 0


def _endless(names: Iterable[str]) -> Iterator[str]:
    yield from names
    raise InputError("There are more images than labels. Those with a label were learned.")


def features(given: object, dim: int) -> Floats:
    """Return the features as float32 [N, dim]. One row may be given by itself."""
    wanted = f"Features must be floats of shape (N, {dim}), as the fleet's extractor gives them"
    return _rows(given, range(dim, dim + 1), "f", wanted, None).values


def vectors(given: object, length: int | None, columns: Columns | None) -> Rows:
    """Return plain vectors as rows.

    They may be of any type of number and, if `length` is None, of any length.

    A table is put in the order of `columns`.
    """
    lengths = range(length or 1, (length or limits.FEATURES) + 1)
    shape = f"(N, {length or f'up to {limits.FEATURES}'})"
    return _rows(given, lengths, "fiub", f"Vectors must be numbers of shape {shape}", columns)


def _rows(given: object, lengths: range, kinds: str, wanted: str, columns: Columns | None) -> Rows:
    try:
        table = read_table(given)
    except Exception as error:  # Ragged lists and tensors each raise their own kind.
        raise InputError(f"{wanted}. This {type(given).__name__} is not: {error}") from None
    array = table.ordered_as(columns)
    if cell := table.first_non_number():
        raise InputError(f"{wanted}, but {cell}.")
    if array.ndim != 2 or array.shape[1] not in lengths or array.dtype.kind not in kinds:
        raise InputError(f"{wanted}, not {array.dtype} {array.shape}.")
    # A NaN fails both comparisons.
    if array.size and not (
        -limits.MAGNITUDE <= float(array.min()) <= float(array.max()) <= limits.MAGNITUDE
    ):
        raise InputError(f"The features hold NaN, infinity or a value past {limits.MAGNITUDE:g}.")
    return Rows(np.ascontiguousarray(array, np.float32), columns or table.columns, table.columns)


def _shown(value: object) -> str:
    is_plain = isinstance(value, str | float | None) or (
        isinstance(value, int) and value.bit_length() < 64
    )
    return repr(value)[:40] if is_plain else f"a {type(value).__name__}"
