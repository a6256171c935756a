"""What an operator does to a fleet. Each goes through the store, so it works while serving."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

import sqlalchemy as sa

from fcil_aggregator.admin import batch_repair, head_choice
from fcil_aggregator.admin.portions import Criteria, GroupSelection, Portion, portions
from fcil_aggregator.durations import seconds_of
from fcil_aggregator.store import (
    access,
    audit,
    blocks,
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
    """In a masked fleet, other devices' views that were in the forgotten device's batches."""
    images: int = 0
    """The images that the fleet had from the device and its clones."""

    def __bool__(self) -> bool:
        return self.is_whole


class Operator:
    """The operator's commands on a fleet, as methods.

    Methods raise InputError for a name that matches nothing, and StateError if the store fails.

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
        """Return a join code that lasts `lifetime` seconds."""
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
        """Return a link to the status page.

        Raises StateError if no aggregator is there to answer it.
        """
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
        """Revoke a device and its clones, and return their ids."""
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
            blocks.require_unblocked(db, name, new_name)
            classes.rename(db, classes.find(db, name), new_name)
            _edited(db, "class rename", f"{name!r} to {new_name!r}")

    def merge_classes(self, source: str, target: str) -> None:
        with self.database.write() as db:
            blocks.require_unblocked(db, source, target)
            merges.merge(db, classes.find(db, source), classes.find(db, target))
            _edited(db, "class merge", f"{source!r} into {target!r}")

    def split_class(self, name: str) -> None:
        """Undo the merge of `name` into another class. What was taught as `name` since goes too."""
        with self.database.write() as db:
            blocks.require_unblocked(db, name)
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

    def block_class(self, name: str) -> bool:
        """Keep a class out of heads whoever teaches it, until `unblock_class`. Nothing is deleted.

        Returns whether the fleet has such a class now. A name can be blocked before it is taught.
        """
        with self.database.write() as db:
            is_known = blocks.block(db, name)
            _edited(db, "class block", repr(name))
            return is_known

    def unblock_class(self, name: str) -> None:
        """Take a blocked class in again, with all that was taught of it meanwhile."""
        with self.database.write() as db:
            blocks.unblock(db, name)
            _edited(db, "class unblock", repr(name))

    def drop(
        self,
        device: str | None = None,
        class_name: str | None = None,
        task: int | None = None,
        *,
        before_task: int | None = None,
        older_than: str | None = None,
        set_aside: bool = False,
        dry_run: bool = False,
    ) -> list[Portion]:
        """Leave the groups that match all that is given out of heads. Returns what they were.

        `older_than` is a time such as "90d", and counts from when a group's task closed.
        """
        wanted = Criteria(device, class_name, task, before_task, set_aside)
        return self._change("drop", wanted, older_than, dry_run)

    def accept(
        self,
        device: str | None = None,
        class_name: str | None = None,
        task: int | None = None,
        *,
        before_task: int | None = None,
        older_than: str | None = None,
        set_aside: bool = False,
        dry_run: bool = False,
    ) -> list[Portion]:
        """Take in groups that were dropped, set aside or aged out. Returns what they were."""
        wanted = Criteria(device, class_name, task, before_task, set_aside)
        return self._change("accept", wanted, older_than, dry_run)

    def _change(
        self,
        action: Literal["drop", "accept"],
        wanted: Criteria,
        older_than: str | None,
        dry_run: bool,
    ) -> list[Portion]:
        if wanted == Criteria() and older_than is None:
            raise InputError(
                f"Say what to {action}: give --device, --class, --task, --before-task or "
                "--older-than."
            )
        with self.database.snapshot() if dry_run else self.database.write() as db:
            if older_than is not None:
                young = fleet.first_task_after(db, time.time() - seconds_of(older_than))
                if wanted.before_task is None or young < wanted.before_task:
                    wanted = wanted._replace(before_task=young)
            if action == "accept" and wanted.class_name is not None:
                blocks.require_unblocked(db, wanted.class_name)
            kind = batch_repair.PieceSelection if fleet.read(db).is_masked else GroupSelection
            selection = kind(db, wanted)
            found = (selection.drop if action == "drop" else selection.accept)(dry_run=dry_run)
            if found and not dry_run:
                images = sum(item.images for item in found)
                _edited(db, action, f"{wanted.described()}: {images} images", selection.device)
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
        """Close the open task and return it, or None if it had no data and was only let go."""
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
        """Release the pinned head. Return False if no head was pinned."""
        with self.database.write() as db:
            if was_pinned := head_choice.unpin(db, time.time()):
                _log(db, "unpin", "")
            return was_pinned

    def upgrade(self, extractor: Path, *, refine: bool = True) -> bool:
        """Begin an upgrade to the file `extractor`.

        Return True if the fleet is on it already, and False if the fleet will calibrate first.
        """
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
        """Wait until every closed task and edit has been dealt with.

        Return False if nobody is serving.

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
