"""The `FleetMember` of a state folder."""

import msgspec
from msgspec.structs import replace

from fcil_edge.storage import groups, vectors
from fcil_edge.storage.extractor_cache import ExtractorCache
from fcil_edge.storage.records import Identity, StoredPlan
from fcil_edge.storage.store import DeviceStore
from fcil_edge.sync.consent import Consent
from fcil_edge.sync.member import Equipment
from fcil_edge.sync.rounds import RoundAnswerer
from fcil_edge.sync.stored_outbox import StoredOutbox
from fcil_edge.teaching import moving, standing, vector_space
from fcil_edge.teaching.live_classifier import LiveClassifier
from fcil_proto.errors import ExtractorError, ProtocolError
from fcil_proto.head import Head
from fcil_proto.messages import ExtractorFile, Plan, Review, Standing
from fcil_proto.vectors import vector_name


class StoredMember:
    def __init__(
        self,
        store: DeviceStore,
        extractors: ExtractorCache,
        classifier: LiveClassifier,
        outbox: StoredOutbox,
        rounds: RoundAnswerer,
        consent: Consent | None = None,
    ) -> None:
        self._store, self._extractors, self._classifier = store, extractors, classifier
        self.outbox, self._rounds, self._consent = outbox, rounds, consent or Consent()
        self.is_withdrawing = False
        """Set while `leave` withdraws the groups, which a new link would otherwise offer again."""

    @property
    def identity(self) -> Identity:
        return self._store.identity

    @property
    def head(self) -> Head | None:
        return self._store.head

    @property
    def edition(self) -> int:
        return self._store.fleet.edition

    def save_identity(self, identity: Identity) -> None:
        self._store.save_identity(identity)

    def save_plan(self, plan: Plan) -> None:
        stored = msgspec.convert(plan, StoredPlan, from_attributes=True)
        is_arriving = self._store.fleet.is_arriving and not self.is_withdrawing
        if is_arriving:
            moving.check_fit(self._store, plan)
        if self._store.fleet.plan and plan.transform != self._store.fleet.transform:
            # A second mean of a group's images, through another transform, would say more of them.
            raise ProtocolError("The aggregator has changed the transform of its features.")
        self._store.save_identity(self._consent.agreed(self._store.identity, plan))
        with self._store.transaction() as db:
            if stored != self._store.fleet.plan:
                self._store.save_fleet(replace(self._store.fleet, plan=stored))
                vectors.drop_image_vectors(db, but_for=stored.new_space)
                self._classifier.invalidate_on_commit()
        if is_arriving and plan.spaces:
            with self._store.transaction():
                moving.arrive(self._store, plan)
                self._classifier.invalidate_on_commit()

    def save_head(self, head: Head) -> None:
        with self._store.transaction() as db:
            self._store.save_head(head)
            groups.forget_former_classes(db, head.model.tasks)
            self._classifier.invalidate_on_commit()

    def review(self, plan: Plan) -> Review:
        return standing.review(self._store, is_masked=plan.masking is not None)

    def save_standing(self, answer: Standing, asked: Review) -> None:
        with self._store.transaction():
            standing.apply_standing(self._store, answer, asked)
            self._classifier.invalidate_on_commit()

    def save_held_back(self, reason: str) -> None:
        with self._store.transaction():
            self._store.save_fleet(replace(self._store.fleet, held_back=reason))

    def is_willing(self, plan: Plan) -> bool:
        return self._rounds.is_willing(plan)

    def make_room(self) -> None:
        """Give up the reserve of a full disk, and share in steps that each free some."""
        self._store.release_reserve()
        self.outbox.is_frugal = True

    # Extractors

    def missing_extractor(self, plan: Plan) -> tuple[ExtractorFile, int] | None:
        cache = self._extractors
        for file in [] if self._has_vectors(plan) or self._is_foreign(plan) else _wanted(plan):
            if cache.find(file.space) or cache.has_exactly(file.space, file.sha256):
                continue
            if (offset := cache.downloaded(file)) < file.length:
                return file, offset
            if not cache.complete(file):
                return file, 0
        return None

    def save_chunk(self, file: ExtractorFile, data: bytes) -> bool:
        cache = self._extractors
        cache.append(file, data)
        return cache.downloaded(file) < file.length or cache.complete(file)

    def equip(self, plan: Plan) -> Equipment:
        if plan.extractor is None:
            return Equipment()
        if self._has_vectors(plan):
            try:
                vector_space.join_fleet(self._store, plan.extractor, plan.columns)
            except ExtractorError as error:
                return Equipment(error=error)
            return Equipment()
        if self._is_foreign(plan):
            return Equipment(
                error=ExtractorError(
                    "This device was given an extractor that is not its fleet's, so it shares "
                    "nothing. Give it the fleet's file, or none, and learn its images again."
                )
            )
        store = self._store
        unusable = {file: why for file in _wanted(plan) if (why := self._problem_with(file))}
        has_extractor = self._extractors.find(store.fleet.space) is not None
        if plan.extractor not in unusable:
            if store.head is None or not has_extractor:
                self._use_space(plan.extractor.space)
        elif not has_extractor or store.fleet.space not in plan.spaces[1:]:
            return Equipment(unusable, ExtractorError(unusable[plan.extractor]))
        if plan.extractor not in unusable:
            self._extractors.note_scale(self._extractors.load(plan.extractor.space))
        files = filter(None, (plan.extractor, plan.upgrade))
        self._extractors.keep_only({store.fleet.space or "", *(file.space for file in files)})
        return Equipment(unusable)

    def _use_space(self, space: str) -> None:
        with self._store.transaction():
            if space != self._store.fleet.space:
                self._store.save_fleet(replace(self._store.fleet, space=space))
                self._classifier.invalidate_on_commit()

    def _has_vectors(self, plan: Plan) -> bool:
        """Return whether the device or its fleet is for plain vectors, so no file is of use."""
        return self._store.fleet.is_for_vectors or any(map(vector_name, plan.spaces))

    def _is_foreign(self, plan: Plan) -> bool:
        given = self._extractors.provisioned
        known = {*plan.spaces, *(file.space for file in _wanted(plan))}
        return bool(given and known) and given.isdisjoint(known)

    def _problem_with(self, file: ExtractorFile) -> str:
        """Return why an extractor cannot be used, or "".

        Loading it runs its probe on this processor.
        """
        try:
            if self._extractors.load(file.space).info.dim != file.dim:
                return "The extractor's feature size is not the fleet's. Export it again."
        except ExtractorError as error:
            return str(error)
        return ""


def _wanted(plan: Plan) -> list[ExtractorFile]:
    """Return the plan's extractor files that the device should get.

    After a move the earlier extractor is named too, but only for devices that have it.
    """
    files = filter(None, (plan.extractor, plan.upgrade))
    return [file for file in files if file.space not in plan.spaces[1:]]
