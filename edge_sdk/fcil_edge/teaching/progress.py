"""Telling the app where its images are."""

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable

from fcil_edge.storage import classes, counts, groups, held, parts, verdicts
from fcil_edge.storage.counts import Count, Counted
from fcil_edge.storage.held import Choice
from fcil_edge.storage.records import GroupState, Use
from fcil_edge.storage.store import DeviceStore
from fcil_edge.teaching import spaces
from fcil_edge.teaching.results import LeftOut, Progress, Synced, Withdrawal
from fcil_proto.names import name_key

_WAITING, _SHARED = 0, 1
_LOCAL_USES = Use.PRIVATE, Use.LOCAL, Use.REST


def listed_names(store: DeviceStore) -> dict[str, str]:
    """Return each label's name in the fleet, or the label itself if that name has another sharing.

    So the sharing that is listed for a name is that of anything learned under it.
    """
    with store.transaction() as db:
        own = classes.read_all(db)
    names = {}
    for key, (name, sharing) in own.items():
        alias = store.current_name(name)
        other = own.get(name_key(alias))
        names[key] = alias if sharing == (other.sharing if other else "blended") else name
    return names


class _Amounts:
    """The running counts, by class."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self.shared = counts.by_class(db, Counted.GROUPS, _SHARED)
        self.offered = counts.by_class(db, Counted.GROUPS, _WAITING)
        self.held = counts.by_class(db, Counted.USE, Use.HELD)
        self.local = [counts.by_class(db, Counted.USE, use) for use in _LOCAL_USES]
        lost: defaultdict[str, Count] = defaultdict(Count)
        self.local.append(lost)
        for key, images, views in verdicts.lost_with_batches(db):
            lost[key], before = Count(images), self.shared[key]
            self.shared[key] = Count(before.images - images, before.views - views)


def _images(*some: dict[str, Count]) -> int:
    return sum(count.images for by_class in some for count in by_class.values())


def synced(store: DeviceStore) -> Synced:
    with store.transaction() as db:
        amounts = _Amounts(db)
        left_out = _left_out(store, listed_names(store))
        withdrawing: Counter[str] = Counter()
        for group in groups.changed(db):
            if group.wanted is None and group.state not in (GroupState.NO_ROOM, GroupState.LACKING):
                withdrawing[group.told or ""] += group.images
        return Synced(
            shared=_images(amounts.shared),
            held=_images(amounts.offered, amounts.held),
            classes=len(store.head.names) if store.head else 0,
            local=_images(*amounts.local),
            held_back=store.fleet.held_back,
            left_out=tuple(item for own in left_out.values() for item in own),
            withdrawing=tuple(Withdrawal(*item) for item in sorted(withdrawing.items())),
        )


def progress(store: DeviceStore, floor: int, *, own_labels: bool = False) -> dict[str, Progress]:
    with store.transaction() as db:
        own, amounts = classes.read_all(db), _Amounts(db)
        names = {key: item.name for key, item in own.items()} if own_labels else listed_names(store)
        every_view, left_out = counts.by_class(db, Counted.VIEWS, 0), _left_out(store, names)
        labels: defaultdict[str, list[str]] = defaultdict(list)
        for key, name in names.items():
            labels[name_key(name)].append(key)
        found, outdated = {}, spaces.images_to_learn_again(store, db)
        for listed, keys in sorted(labels.items()):
            name, sharing = names[keys[0]], own[keys[0]].sharing
            is_open, alias = store.is_open_class(sharing), store.current_name(name)
            shared, offered = _total(amounts.shared, keys), _total(amounts.offered, keys)
            waiting, known = _total(amounts.held, keys), _total(every_view, keys)
            held_views = offered.views + (waiting.views if is_open else waiting.scenes)
            is_begun = shared.views or offered.views or sharing == "private"
            local = sum(_total(by_class, keys).images for by_class in amounts.local)
            found[name] = Progress(
                views=max(known.views if is_open else known.scenes, shared.views + held_views),
                needed=0 if is_begun else min(_needed(store, key, is_open, floor) for key in keys),
                shared=shared.views > 0,
                images=shared.images + offered.images + waiting.images + local,
                shared_views=shared.views,
                held_views=held_views,
                left_out=tuple(left_out[listed]),
                sharing=sharing,
                fleet_name="" if name_key(alias) == listed else alias,
                learn_again=sum(outdated[key] for key in keys),
                blocked=store.is_blocked(name),
            )
    return found


def _total(by_class: defaultdict[str, Count], keys: Iterable[str]) -> Count:
    return Count(*map(sum, zip(*(by_class[key] for key in keys), strict=True)))


def _needed(store: DeviceStore, key: str, is_open: bool, floor: int) -> int:
    """Return how many more views the class needs before it can be shared.

    Only views in the device's present space can be joined by new ones.
    """
    least = 1 if is_open or store.identity.helper else floor
    with store.transaction() as db:
        choice = Choice(key, [store.fleet.space or ""], parts.last_id(db), is_open)
        return least - len(held.first_views(db, choice, [range(2**62)], least))


def _left_out(store: DeviceStore, names: dict[str, str]) -> defaultdict[str, list[LeftOut]]:
    """Return what was offered and is not in the device's head, by its name's key in `names`."""
    with store.transaction() as db:
        rows = verdicts.images_left_out(db)
        if held_back := store.fleet.held_back:
            late = groups.images_from_task(db, store.head_tasks)
            rows += [(key, held_back, "", count) for key, count in late]
    totals: Counter[tuple[str, str, str]] = Counter()
    for key, reason, detail, count in sorted(rows):
        totals[names[key], reason, detail] += count
    found: defaultdict[str, list[LeftOut]] = defaultdict(list)
    for (name, reason, detail), count in totals.items():
        found[name_key(name)].append(LeftOut(name, reason, count, detail))
    return found
