"""Telling the app where its images are."""

import math
from collections import Counter, defaultdict

from fcil_edge.storage import images, summaries
from fcil_edge.storage.store import DeviceStore
from fcil_edge.teaching.results import LeftOut, Progress, Synced

_ROUNDING = 1e-3
"""What is left of a withdrawn group is a sum of shares of views, which floats hold inexactly."""


def counts(store: DeviceStore) -> Synced:
    places: Counter[str] = Counter()
    with store.transaction() as db:
        for item in summaries.amounts(db):
            places[item.place] += item.images
        left_out = tuple(item for own in _left_out(store).values() for item in own)
        classes = len(store.head.names) if store.head else 0
        held_back = store.fleet.held_back
    return Synced(places["shared"], places["held"], classes, places["local"], held_back, left_out)


def progress(store: DeviceStore, floor: int) -> dict[str, Progress]:
    views: defaultdict[str, Counter[str]] = defaultdict(Counter)
    totals: Counter[str] = Counter()
    with store.transaction() as db:
        for item in summaries.amounts(db):
            views[item.key][item.place] += math.ceil(item.views - _ROUNDING)
            totals[item.key] += item.images
        names, grouped = images.class_names(db), summaries.grouped_classes(db)
        left_out = _left_out(store)
        return {
            names[key]: Progress(
                views=own.total(),
                needed=0
                if key in grouped
                else max(store.identity.least_views(floor) - own["held"], 0),
                shared=own["shared"] > 0,
                images=totals[key],
                shared_views=own["shared"],
                held_views=own["held"],
                left_out=tuple(left_out[key]),
            )
            for key, own in sorted(views.items())
        }


def _left_out(store: DeviceStore) -> defaultdict[str, list[LeftOut]]:
    """By class."""
    found: defaultdict[str, list[LeftOut]] = defaultdict(list)
    with store.transaction() as db:
        rows = summaries.left_out(db, store.head_tasks, store.fleet.held_back)
        names = images.class_names(db) if rows else {}
        for key, reason, detail, count in rows:
            found[key].append(LeftOut(names[key], reason, count, detail))
    return found
