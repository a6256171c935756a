"""What an operator does to a fleet. Each goes through the store, so it works while serving."""

import time
from pathlib import Path

import sqlalchemy as sa

from fcil_aggregator import upgrade
from fcil_aggregator.methods import METHODS
from fcil_aggregator.store import access, cluster, fleet, heads, ledger, schema
from fcil_aggregator.store.database import Database
from fcil_proto.errors import InputError, StateError, SyncTimeoutError
from fcil_proto.joincode import JoinCode, to_url

_POLL_SECONDS = 0.01


class Operator:
    def __init__(self, state: Path) -> None:
        self.database = Database(state)

    def close(self) -> None:
        self.database.close()

    # Access

    def invite(
        self, address: str | None = None, lifetime: float = 86400, uses: int | None = None
    ) -> str:
        """A join code that lasts `lifetime` seconds."""
        with self.database.write() as db:
            report = _report(db)
            url = to_url(address, report.url.partition(":")[0]) if address else report.url
            secret = access.invite(db, "join", time.time(), lifetime, uses)
        return JoinCode(url, secret, report.authority, report.hostname).text()

    def page(self, lifetime: float = 86400) -> str:
        """A link to the status page."""
        with self.database.write() as db:
            secret = access.invite(db, "page", time.time(), lifetime, None)
            return f"{_report(db).monitor}/#{secret.hex()}"

    def withdraw_invites(self) -> int:
        with self.database.write() as db:
            return access.withdraw_invites(db)

    def revoke(self, device: str) -> list[str]:
        """`device` is a name or the start of an id. Returns its id and those of its clones."""
        with self.database.write() as db:
            return access.revoke(db, _find_device(db, device))

    def forget(self, device: str) -> bool:
        """Revoke a device, and drop all that came from it. False if a calibration had to stay."""
        with self.database.write() as db:
            for member in access.revoke(db, _find_device(db, device)):
                ledger.forget(db, member)
            heads.drop_all(db)
            db.execute(sa.delete(schema.mail))
            fleet.mark_edited(db)
            is_whole = upgrade.refit(db)
        self.database.scrub()
        return is_whole

    # Classes

    def rename_class(self, name: str, new_name: str) -> None:
        with self.database.write() as db:
            ledger.rename(db, ledger.find_class(db, name), new_name)
            fleet.mark_edited(db)

    def merge_classes(self, source: str, target: str) -> None:
        with self.database.write() as db:
            ledger.merge(db, ledger.find_class(db, source), ledger.find_class(db, target))
            fleet.mark_edited(db)

    def remove_class(self, name: str) -> None:
        with self.database.write() as db:
            ledger.remove(db, ledger.find_class(db, name))
            fleet.mark_edited(db)

    # Tasks and heads

    def open_task(self) -> int:
        """Hold the current task open until `close_task`."""
        with self.database.write() as db:
            fleet.update(db, held=True)
            return fleet.read(db).task

    def close_task(self) -> int | None:
        """The task that was closed, or None if it had no data and was only let go."""
        with self.database.write() as db:
            task = fleet.read(db).task
            if not ledger.arrivals(db, task):
                fleet.update(db, held=False)
                return None
            fleet.close_task(db)
            return task

    def roll_back(self, version: int | None = None) -> int:
        """Publish an earlier head again; by default the one before the newest."""
        kept = schema.heads.c
        with self.database.write() as db:
            row = fleet.read(db)
            tags = dict(db.execute(sa.select(kept.version, kept.tag).order_by(kept.version)).all())
            earlier = list(tags)[:-1]
            if version is None and earlier:
                version = earlier[-1]
            old = heads.load(db, tags[version]) if version in earlier and version else None
            if old is None or version is None:
                raise InputError(f"There is no such earlier head. Those kept are: {earlier}.")
            if old.head.space != fleet.extractors(db)[row.extractor or ""].space:
                raise InputError("That head is for another extractor. Use `upgrade --rollback`.")
            heads.publish(db, old._replace(epoch=row.epoch), row.task, 0, time.time())
            return version

    def upgrade(self, extractor: Path, *, refine: bool = True) -> bool:
        """True if the fleet is on the new extractor already; False if it will calibrate first."""
        with self.database.write() as db:
            return upgrade.begin(db, extractor.read_bytes(), refine=refine)

    def roll_back_upgrade(self) -> str:
        with self.database.write() as db:
            return upgrade.roll_back(db)

    def await_head(self, timeout: float) -> bool:
        """Wait until the head has every closed task and edit in it. False if nobody is serving."""
        started = time.monotonic()
        while True:
            with self.database.snapshot() as db:
                row = fleet.read(db)
                if heads.covers(db, row):
                    return True
                if not cluster.reports(db, time.time()):
                    return False
            waited = time.monotonic() - started
            if waited > timeout:
                why = ", since its rounds need a device online" * METHODS[row.method].is_paper
                raise SyncTimeoutError(f"The change is stored, but there is no new head yet{why}.")
            time.sleep(min(_POLL_SECONDS + waited / 50, 0.5))


def _report(db: sa.Connection) -> cluster.Report:
    reports = cluster.reports(db, None)
    if not reports:
        raise StateError("This fleet has no address yet. Start `aggregator serve` first.")
    return reports[0]


def _find_device(db: sa.Connection, text: str) -> str:
    device = schema.devices.c
    matches = (device.name == text) | device.id.startswith(text, autoescape=True)
    found = list(db.scalars(sa.select(device.id).where(matches))) if text else []
    if len(found) != 1:
        problem = f"{len(found)} devices match" if found else "No device matches"
        raise InputError(f"{problem} {text!r}. Give an id from `aggregator devices`.")
    return str(found[0])
