"""The calls that change a whole class, or a whole addition. None needs an image."""

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Sequence

from fcil_edge.storage import additions, classes, counts, groups, parts, verdicts, views
from fcil_edge.storage.classes import SHARINGS, Sharing
from fcil_edge.storage.counts import Counted
from fcil_edge.storage.parts import ViewPart
from fcil_edge.storage.records import Use
from fcil_edge.storage.store import DeviceStore
from fcil_edge.teaching import relabelling, removal, wanted
from fcil_edge.teaching.correcting import count_others, frames_by_group
from fcil_edge.teaching.progress import listed_names
from fcil_edge.teaching.results import Addition, Changed, SharingSet
from fcil_proto.errors import InputError
from fcil_proto.names import name_key

_SHARED = 1


def _listed_as(store: DeviceStore, name: str) -> list[str]:
    """Return the labels that `progress` lists under this name."""
    return [key for key, own in listed_names(store).items() if name_key(own) == name_key(name)]


def _meant_by(store: DeviceStore, name: str) -> list[str]:
    """Return the app's own label or, if it has none such, those that the fleet has given this name.

    So no merge can make a call reach a class that the app did not name.
    """
    key = name_key(name)
    with store.transaction() as db:
        return [key] if key in classes.read_all(db) else _listed_as(store, name)


def add_class(store: DeviceStore, name: str) -> None:
    key = name_key(name)
    with store.transaction() as db:
        classes.add(db, key, name)
        classes.choose(db, key, classes.sharing_of(db, key))


def set_sharing(store: DeviceStore, name: str, sharing: Sharing) -> SharingSet:
    """Set a class's sharing.

    A stricter sharing also holds for the labels that the fleet has given this name.
    """
    shared = made_private = 0
    with store.transaction() as db:
        keys = {name_key(name)} | {
            key
            for key in _listed_as(store, name)
            if SHARINGS.index(sharing) <= SHARINGS.index(classes.sharing_of(db, key))
        }
        classes.add(db, name_key(name), name)
        for key in keys:
            made_private += _choose(store, key, sharing)
            shared += counts.of_class(db, Counted.GROUPS, _SHARED, key).images
    return SharingSet(sharing, shared, made_private)


def _choose(store: DeviceStore, key: str, sharing: Sharing) -> int:
    """Set one class's sharing, and return how many images that made private."""
    with store.transaction() as db:
        is_same = sharing == classes.sharing_of(db, key)
        classes.choose(db, key, sharing)
        if is_same:
            return 0
        numbers = parts.groups_of_class(db, key)
        wanted.refresh(store, numbers)
        if sharing != "private":
            parts.settle_use(db, "class = ?", key, is_open=store.is_open_class(sharing))
            return 0
        groups.delete_features(db, numbers)
        unshared = parts.where(
            db, "class = ? AND use IN (?, ?, ?)", key, Use.HELD, Use.LOCAL, Use.REST
        )
        parts.update(db, relabelling.made_private(db, unshared))
    return sum(part.frames for part in unshared)


def rename(store: DeviceStore, name: str, new_name: str) -> Changed:
    """Give all of a class's images another label. Raises InputError if there is no such class."""
    key = name_key(new_name)
    with store.transaction() as db:
        sources = _meant_by(store, name)
        if not sources:
            raise InputError(f"This device has no class {name!r}. `progress` lists those it has.")
        if sources == [key]:
            classes.respell(db, key, new_name)
        known = classes.read_all(db)
        joined = {*sources, key} & known.keys()
        strictest = min((known[own].sharing for own in joined), key=SHARINGS.index)
        classes.add(db, key, new_name)
        if any(classes.chosen_sharing(db, own) for own in joined):
            _choose(store, key, strictest)
        for source in set(sources) - {key}:
            classes.choose(db, source, None)
        result = _relabel(store, [part for own in sources for part in parts.of_class(db, own)], key)
        for source in sources:
            views.move_retired(db, source, key)
    return result


def unlearn_class(store: DeviceStore, name: str, *, keep_sharing: bool) -> Changed:
    with store.transaction() as db:
        keys = _meant_by(store, name)
        for key in keys:
            if not keep_sharing or classes.sharing_of(db, key) == "blended":
                classes.choose(db, key, None)
        return _unlearn(store, [part for key in keys for part in parts.of_class(db, key)])


def undo(store: DeviceStore, addition: int) -> Changed:
    with store.transaction() as db:
        return _unlearn(store, _parts_of(db, addition))


def relabel(store: DeviceStore, addition: int, name: str) -> Changed:
    with store.transaction() as db:
        own = _parts_of(db, addition)
        classes.add(db, name_key(name), name)
        return _relabel(store, own, name_key(name))


def _parts_of(db: sqlite3.Connection, addition: int) -> list[ViewPart]:
    if not additions.is_kept(db, addition):
        raise InputError(
            f"Addition {addition} is not among this device's latest {additions.KEPT_ADDITIONS:,}. "
            "`additions` lists those. Change older images with `correct` or `unlearn`."
        )
    return parts.of_addition(db, addition)


def check_continuable(db: sqlite3.Connection, addition: int) -> None:
    """Raise InputError unless the addition is kept, and still has an image."""
    if not counts.by_class(db, Counted.ADDITION, addition):
        raise InputError(
            f"Addition {addition} was taken back, or is not among the latest. To begin a new one, "
            "name none."
        )


def _unlearn(store: DeviceStore, some: Sequence[ViewPart]) -> Changed:
    result = Changed(changed=sum(part.frames for part in some))
    with store.transaction() as db:
        removal.unlearn_parts(store, some)
        count_others(db, result, frames_by_group(some))
    return result


def _relabel(store: DeviceStore, some: Sequence[ViewPart], key: str) -> Changed:
    moved = [part for part in some if part.key != key]
    result = Changed(changed=sum(part.frames for part in moved))
    result.unchanged = sum(part.frames for part in some) - result.changed
    with store.transaction() as db:
        relabelling.move(store, moved, key)
        count_others(db, result, frames_by_group(moved))
    return result


def list_additions(store: DeviceStore) -> list[Addition]:
    """Return the additions that are kept, newest first."""
    with store.transaction() as db:
        names = classes.read_all(db)
        by_addition: defaultdict[tuple[int, float], dict[str, int]] = defaultdict(dict)
        for number, time, key, count in additions.with_images(db):
            by_addition[number, time][names[key].name] = count
        others: Counter[int] = Counter()
        pieces: defaultdict[int, set[int]] = defaultdict(set)
        for number, group, count, is_piece in additions.others_in_groups(db):
            others[number] += count
            if is_piece:
                pieces[number].add(group)
        return [
            Addition(
                id=number,
                label=next(iter(own)),
                images=sum(own.values()),
                time=time,
                labels=tuple(own),
                others_withdrawn=others[number],
                other_views_withdrawn=verdicts.other_views(db, pieces[number]),
            )
            for (number, time), own in by_addition.items()
        ]
