"""What an operator does to a fleet. Each goes through the store, so it works while serving."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

import sqlalchemy as sa

from fcil_aggregator.admin import batch_repair, head_choice
from fcil_aggregator.admin.portions import GroupSelection, Portion, portions
from fcil_aggregator.store import (
    access,
    audit,
    classes,
    cluster,
    edits,
    entries,
    fleet,
    heads,
    merges,
)
from fcil_aggregator.store.schema import ledger, mail
from fcil_aggregator.store.state_folder import open_fleet
from fcil_aggregator.upgrade import moving
from fcil_learning.methods import method_named
from fcil_proto.errors import InputError, StateError, SyncTimeoutError
from fcil_proto.joincode import JoinCode, to_url

_POLL_SECONDS = 0.01


class Forgotten(NamedTuple):
    """What else `forget` did. It is true unless an upgrade's calibration had to stay."""

    is_whole: bool
    ended_a_pin: bool
    other_views: int = 0
    """In a masked fleet: other devices' views that were in its batches."""
    images: int = 0
    """Those that the fleet had from the device and its clones."""

    def __bool__(self) -> bool:
        return self.is_whole


class Operator:
    """Methods raise InputError for a name that matches nothing, and StateError if the store fails.

    A device is given by its name, or by the start of its id.
    """

    def __init__(self, state: Path) -> None:
        self.database = open_fleet(state)

    def close(self) -> None:
        self.database.close()

    # Access

    def invite(
        self, address: str | None = None, lifetime: float = 86400, uses: int | None = None
    ) -> str:
        """A join code that lasts `lifetime` seconds."""
        with self.database.write() as db:
            reports = cluster.reports(db, None)
            if not reports:
                raise StateError("This fleet has no address yet. Start `aggregator serve` first.")
            report = reports[0]
            url = to_url(address, report.url.partition(":")[0]) if address else report.url
            secret = access.invite(db, "join", time.time(), lifetime, uses)
            _log(db, "invite", f"for {lifetime:g} s and {uses or 'any number of'} devices")
            row, key = fleet.read(db), fleet.secret(db, "vouchers")
        terms = row.method, row.is_masked, row.epsilon, access.fleet_id(key)
        return JoinCode(url, secret, report.authority, report.hostname, *terms).text()

    def page(self, lifetime: float = 86400) -> str:
        """A link to the status page. Raises StateError if no aggregator is there to answer it."""
        with self.database.write() as db:
            reports = cluster.reports(db, time.time())
            if not reports:
                raise StateError("No aggregator is serving the page. Start `aggregator serve`.")
            secret = access.invite(db, "page", time.time(), lifetime, None)
            _log(db, "page", f"a link for {lifetime:g} s")
            return f"{reports[0].monitor}/#{secret.hex()}"

    def withdraw_invites(self) -> int:
        with self.database.write() as db:
            count = access.withdraw_invites(db)
            _log(db, "withdraw", f"{count} join codes and page links")
            return count

    def revoke(self, device: str) -> list[str]:
        """Returns its id and those of its clones."""
        with self.database.write() as db:
            members = access.revoke(db, access.find_device(db, device))
            _log(db, "revoke", device, members[0])
            return members

    def forget(self, device: str, *, dry_run: bool = False) -> Forgotten:
        """Revoke a device, and delete all that came from it, every kept head included.

        A `dry_run` changes nothing, and gives the same result.
        """
        with self.database.write() as db, db.begin_nested() as changes:
            was_pinned = fleet.read(db).is_pinned
            members = access.revoke(db, access.find_device(db, device))
            images, other_views = batch_repair.cost_of_forgetting(db, members)
            images += sum(item.images for item in portions(db, ledger.c.device.in_(members)))
            batch_repair.forget_devices(db, members)
            edits.forget_devices(db, members)
            audit.erase_details(db, members)
            heads.delete_all(db)
            db.execute(sa.delete(mail))
            fleet.mark_edited(db)
            is_whole = moving.refit(db)
            _log(db, "forget", device, members[0])
            if dry_run:
                changes.rollback()
        if not dry_run:
            self.database.scrub()
        return Forgotten(is_whole, was_pinned, other_views, images)

    # The ledger

    def rename_class(self, name: str, new_name: str) -> None:
        with self.database.write() as db:
            classes.rename(db, classes.find(db, name), new_name)
            _edited(db, "class rename", f"{name!r} to {new_name!r}")

    def merge_classes(self, source: str, target: str) -> None:
        with self.database.write() as db:
            merges.merge(db, classes.find(db, source), classes.find(db, target))
            _edited(db, "class merge", f"{source!r} into {target!r}")

    def split_class(self, name: str) -> None:
        """Undo the merge of `name` into another class. What was taught as `name` since goes too."""
        with self.database.write() as db:
            class_id, keys = merges.split(db, name)
            batch_repair.follow_split(db, keys)
            classes.delete_empty(db, [class_id])
            _edited(db, "class split", repr(name))

    def remove_class(self, name: str) -> None:
        with self.database.write() as db:
            if fleet.read(db).is_masked:
                batch_repair.remove_class(db, name)
            else:
                edits.remove_class(db, classes.find(db, name))
            _edited(db, "class remove", repr(name))

    def drop(
        self,
        device: str | None = None,
        class_name: str | None = None,
        task: int | None = None,
        *,
        set_aside: bool = False,
        dry_run: bool = False,
    ) -> list[Portion]:
        """Leave the groups that match all that is given out of heads. Returns what they were."""
        return self._change("drop", (device, class_name, task), dry_run, set_aside)

    def accept(
        self,
        device: str | None = None,
        class_name: str | None = None,
        task: int | None = None,
        *,
        dry_run: bool = False,
    ) -> list[Portion]:
        """Take in groups that were dropped or set aside, for good. Returns what they were."""
        return self._change("accept", (device, class_name, task), dry_run)

    def _change(
        self,
        action: Literal["drop", "accept"],
        wanted: tuple[str | None, str | None, int | None],
        dry_run: bool,
        set_aside: bool = False,
    ) -> list[Portion]:
        if wanted == (None, None, None) and not set_aside:
            raise InputError(f"Say what to {action}: give --device, --class or --task.")
        with self.database.snapshot() if dry_run else self.database.write() as db:
            kind = batch_repair.PieceSelection if fleet.read(db).is_masked else GroupSelection
            selection = kind(db, *wanted)
            if action == "drop":
                found = selection.drop(dry_run=dry_run, only_set_aside=set_aside)
            else:
                found = selection.accept(dry_run=dry_run)
            if found and not dry_run:
                named = zip(("device", "class", "task"), wanted, strict=True)
                terms = [f"{key} {value!r}" for key, value in named if value is not None]
                given = ", ".join([*terms, "set aside"] if set_aside else terms)
                images = sum(item.images for item in found)
                _edited(db, action, f"{given}: {images} images", selection.device)
            return found

    # Tasks and heads

    def open_task(self) -> int:
        """Hold the current task open until `close_task`."""
        with self.database.write() as db:
            fleet.update(db, held=True)
            task = fleet.read(db).task
            _log(db, "task open", f"task {task}")
            return task

    def close_task(self) -> int | None:
        """The task that was closed, or None if it had no data and was only let go."""
        with self.database.write() as db:
            task = fleet.read(db).task
            _log(db, "task close", f"task {task}")
            if not entries.count(db, task):
                fleet.update(db, held=False)
                return None
            fleet.close_task(db)
            return task

    def roll_back(self, version: int | None = None) -> int:
        """Publish an earlier head again; by default the one before the newest."""
        with self.database.write() as db:
            version = head_choice.roll_back(db, version, time.time())
            _log(db, "rollback", f"to head {version}")
            return version

    def pin(self, version: int | None = None) -> int:
        """Hold a head in force until `unpin`; by default the one that is."""
        with self.database.write() as db:
            version = head_choice.pin(db, version, time.time())
            _log(db, "pin", f"head {version}")
            return version

    def unpin(self) -> bool:
        """False if no head was pinned."""
        with self.database.write() as db:
            if was_pinned := head_choice.unpin(db, time.time()):
                _log(db, "unpin", "")
            return was_pinned

    def upgrade(self, extractor: Path, *, refine: bool = True) -> bool:
        """True if the fleet is on the new extractor already; False if it will calibrate first."""
        with self.database.write() as db:
            has_moved = moving.begin(db, extractor.read_bytes(), refine=refine)
            _log(db, "upgrade", f"to {extractor.name}")
            return has_moved

    def roll_back_upgrade(self) -> str:
        with self.database.write() as db:
            outcome = moving.roll_back(db)
            _log(db, "upgrade --rollback", outcome)
            return outcome

    def await_head(self, timeout: float, check: Callable[[], None] = lambda: None) -> bool:
        """Wait until every closed task and edit has been dealt with. False if nobody is serving.

        `check` is called meanwhile, and may raise.
        """
        started = time.monotonic()
        while True:
            with self.database.snapshot() as db:
                row = fleet.read(db)
                if row.is_decided:
                    return True
                if not cluster.reports(db, time.time()):
                    return False
            check()
            waited = time.monotonic() - started
            if waited > timeout:
                needs_rounds = method_named(row.method).needs_rounds
                why = ", since its rounds need a device online" if needs_rounds else ""
                raise SyncTimeoutError(f"The change is stored, but there is no new head yet{why}.")
            time.sleep(min(_POLL_SECONDS + waited / 50, 0.5))


def _log(db: sa.Connection, action: str, detail: str, device: str = "") -> None:
    audit.record(db, audit.Actor.OPERATOR, action, detail, device)


def _edited(db: sa.Connection, action: str, detail: str, device: str = "") -> None:
    fleet.mark_edited(db)
    _log(db, action, detail, device)
