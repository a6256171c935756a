"""A device's features when its fleet changes extractor.

They stay in the space that made them. A map translates them only as the device's own head reads
them, and the app gives exact ones by learning its images again.
"""

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from fcil_edge.storage import classes, counts, groups, images, parts, records, vectors, verdicts
from fcil_edge.storage.counts import Counted
from fcil_edge.storage.images import KnownImage
from fcil_edge.storage.parts import ViewPart
from fcil_edge.storage.records import FleetRecord, GroupState, StoredMap, Use
from fcil_edge.storage.store import DeviceStore
from fcil_edge.storage.vectors import BySpace, Owner
from fcil_edge.teaching import outgoing
from fcil_edge.teaching.frames import Frame
from fcil_proto import limits
from fcil_proto.arrays import Floats
from fcil_proto.head import transform
from fcil_proto.messages import Translation
from fcil_proto.stored.records import StoredArray


def usable(fleet: FleetRecord) -> set[str]:
    """Return the spaces that the fleet can use."""
    return {fleet.space or "", *(fleet.plan.spaces if fleet.plan else ())}


def wanted_spaces(fleet: FleetRecord) -> set[str]:
    """Return the spaces in which images need features: the device's, and an upgrade's new one."""
    return set(filter(None, (fleet.space, fleet.plan.new_space if fleet.plan else None)))


def of_image(db: sqlite3.Connection, known: KnownImage) -> set[str]:
    """Return the spaces in which the record has an image's features."""
    part = known.part
    if part.pool is None:
        return set(vectors.spaces_of(db, Owner.PART, part.id))
    own = vectors.spaces_of(db, Owner.IMAGE, known.id)
    return {*own, *vectors.spaces_of(db, Owner.POOL, part.pool)}


def pair(store: DeviceStore, named: Sequence[tuple[KnownImage, Frame]]) -> None:
    """Keep these images' new features. A pool has its mean once it has those of all its images."""
    with store.transaction() as db:
        for known, frame in named:
            lacking = wanted_spaces(store.fleet) - of_image(db, known)
            new = {space: vector for space, vector in frame.vectors.items() if space in lacking}
            vectors.save(db, Owner.IMAGE, [(known.id, new)])
        for part in {known.part.pool: known.part for known, _ in named}.values():
            for space in _fill_pool(store, db, part):
                _offer_pair(store, db, part.group or 0, space)


def _fill_pool(store: DeviceStore, db: sqlite3.Connection, member: ViewPart) -> list[str]:
    """Give a pool its mean in each space that all its images have, and return those spaces."""
    weights = {part.id: part.weight for part in parts.of_pool(db, member)}
    own = {image: weights[part] for part, image, _, _ in images.in_parts(db, weights)}
    spaces = [s for s in wanted_spaces(store.fleet) if vectors.all_have(db, Owner.IMAGE, own, s)]
    if spaces:
        found, shares = vectors.read(db, Owner.IMAGE, own), np.array(list(own.values()), np.float32)
        rows = {space: np.array([found[image][space] for image in own]) for space in spaces}
        kind, shares = store.fleet.transform, shares / shares.sum()
        means = {space: shares @ transform(raw, kind) for space, raw in rows.items()}
        vectors.save(db, Owner.POOL, [(member.pool or 0, means)])
        vectors.delete(db, Owner.IMAGE, own)
    return spaces


def _offer_pair(store: DeviceStore, db: sqlite3.Connection, number: int, space: str) -> None:
    """Have an amendment tell the fleet of a group's mean in another space, once that is whole."""
    (group,) = groups.numbered(db, [number])
    is_kept = (
        group.state == GroupState.STORED and verdicts.reason_of(db, number) != verdicts.REMOVED
    )
    if is_kept and space in outgoing.means_of(store, group):
        groups.set_state(db, [number], GroupState.UNSURE)


# Maps


def space_to_map(store: DeviceStore) -> str | None:
    """Return an earlier space that is worth fetching a map for, which is large.

    It is if it alone has features that are private, or are of a class that the head lacks.
    """
    plan, head = store.fleet.plan, store.usable_head
    if plan is None or head is None or head.space not in plan.spaces[:1]:
        return None
    with store.transaction() as db:
        unmapped = [space for space in plan.spaces[1:] if not _map(db, space, head.space)]
        own = _own_uses(store, db) if unmapped else {}
        for space in unmapped:
            if any(parts.any_only_in(db, key, own[key], space, head.space) for key in own):
                return space
    return None


def _own_uses(store: DeviceStore, db: sqlite3.Connection) -> dict[str, list[Use]]:
    """Return, by class, the uses of the images that the fleet's head does not stand for."""
    head = store.usable_head
    in_head = set(map(store.current_key, head.names if head else ()))
    lacking = (key for key in classes.read_all(db) if store.current_key(key) not in in_head)
    private = counts.by_class(db, Counted.USE, Use.PRIVATE)
    return {key: [Use.PRIVATE] for key in private} | {key: list(Use) for key in lacking}


def images_to_learn_again(store: DeviceStore, db: sqlite3.Connection) -> Counter[str]:
    """Count by class the images worth learning again, which lack the newest extractor's features.

    They are the device's own, which it can only translate; held ones, which no new view can join;
    and during an upgrade its shared ones.
    """
    plan = store.fleet.plan
    if plan is None or not (plan.new_space or plan.spaces[1:] or store.identity.former):
        return Counter()
    uses = defaultdict(list, _own_uses(store, db))
    is_pairing = plan.new_space and store.identity.helper is None  # A piece is never paired.
    for key in classes.read_all(db):
        uses[key] += [Use.HELD, Use.GROUPED] if is_pairing else [Use.HELD]
    space = plan.new_space or store.fleet.space or ""
    found: Counter[str] = Counter()
    for key in uses:
        for group, count in parts.images_lacking(db, key, uses[key], space).items():
            if group is None or verdicts.reason_of(db, group) not in verdicts.TAKEN_OUT:
                found[key] += count
    return found


def save_map(store: DeviceStore, source: str, translation: Translation) -> None:
    arrays = map(StoredArray.of, (translation.matrix, translation.offset))
    with store.transaction() as db:
        records.write(db, f"map from {source}", StoredMap(translation.space, *arrays))


def _map(db: sqlite3.Connection, source: str, target: str) -> StoredMap | None:
    stored = records.load(db, f"map from {source}", StoredMap)
    return stored if stored and stored.target == target else None


class Translator:
    """A source of transformed features in the device's space, from whichever space has them."""

    def __init__(self, store: DeviceStore, db: sqlite3.Connection) -> None:
        self._db, self._space = db, store.fleet.space or ""
        self._kind = store.fleet.transform
        head = store.usable_head
        self._dim = head.dim if head else 0
        self._maps: dict[str, tuple[Floats, Floats] | None] = {}

    def rows(self, found: Sequence[BySpace], *, is_raw: bool) -> tuple[list[int], Floats]:
        """Return the places in `found` that can be had in the device's space, and their rows."""
        sources = [self._source(by_space) for by_space in found]
        places: list[int] = []
        rows = []
        for space in dict.fromkeys(filter(None, sources)):
            own = [place for place, source in enumerate(sources) if source == space]
            page = np.array([found[place][space] for place in own])
            page = transform(page, self._kind) if is_raw else page
            if arrays := self._maps.get(space):
                page = (page @ arrays[0] + arrays[1]).clip(-limits.MAGNITUDE, limits.MAGNITUDE)
            places += own
            rows.append(page)
        return places, np.concatenate(rows) if rows else np.zeros((0, 0), np.float32)

    def _source(self, by_space: BySpace) -> str | None:
        if self._space in by_space:
            return self._space
        for space, vector in by_space.items():
            if space not in self._maps:
                self._maps[space] = self._arrays(space, len(vector))
            if self._maps[space]:
                return space
        return None

    def _arrays(self, source: str, dim: int) -> tuple[Floats, Floats] | None:
        """Return the matrix and offset of the map from `source`, or None if no map fits."""
        stored = _map(self._db, source, self._space)
        if not stored or (stored.matrix.shape, stored.offset.shape) != (
            (dim, self._dim),
            (self._dim,),
        ):
            return None
        return stored.matrix.values(), stored.offset.values()
