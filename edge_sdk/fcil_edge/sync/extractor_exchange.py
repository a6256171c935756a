"""The part of a session that gets the extractors of the fleet's plan."""

import logging

from fcil_edge.sync.member import Equipment, FleetMember
from fcil_proto.errors import ExtractorError, RefusedError
from fcil_proto.messages import ExtractorFile, Fetch, Plan, Unusable

_log = logging.getLogger("fcil_edge")
_REASON_LENGTH = 300


class ExtractorExchange:
    def __init__(self, member: FleetMember) -> None:
        self._member = member
        self._equipped_for: Plan | None = None
        self._equipment = Equipment()
        self._fetching: ExtractorFile | None = None
        self._reported: set[str] = set()

    @property
    def error(self) -> ExtractorError | None:
        """The error, if any, for which the device can take no part until the plan changes."""
        return self._equipment.error

    def lacks_fleets(self, plan: Plan) -> bool:
        """Return whether the device keeps an earlier extractor, as it cannot run the fleet's."""
        return plan.extractor in self._equipment.unusable

    def check_again_if(self, is_in_doubt: bool) -> None:
        if is_in_doubt:
            self._equipped_for = None

    def next_request(self, plan: Plan) -> Fetch | Unusable | None:
        if plan != self._equipped_for:
            if missing := self._member.missing_extractor(plan):
                file, offset = missing
                if file != self._fetching:
                    _log.info("Fetching the extractor: %.1f MB.", file.length / 1e6)
                self._fetching = file
                return Fetch(file.sha256, offset)
            self._equipment, self._equipped_for = self._member.equip(plan), plan
        for file, reason in self._equipment.unusable.items():
            if file.sha256 not in self._reported:
                _log.warning("This device cannot use an extractor of its fleet. %s", reason)
                line = "".join(letter if letter.isprintable() else " " for letter in reason)
                return Unusable(file.sha256, line[:_REASON_LENGTH])
        return None

    def on_chunk(self, data: bytes) -> None:
        assert self._fetching is not None
        if not self._member.save_chunk(self._fetching, data):
            raise RefusedError("retry", "The downloaded extractor failed its hash.")

    def on_reported(self, asked: Unusable) -> None:
        self._reported.add(asked.sha256)
