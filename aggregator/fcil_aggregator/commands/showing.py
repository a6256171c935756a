"""The subcommands that only show something."""

from argparse import Namespace
from collections.abc import Callable
from typing import TypeVar

import msgspec
import sqlalchemy as sa

from fcil_aggregator.admin import status as statuses
from fcil_aggregator.admin.advice import Advice, Remedy
from fcil_aggregator.admin.quality import Quality
from fcil_aggregator.admin.status import DeviceStatus, FleetStatus
from fcil_aggregator.commands.common import moment, print_json
from fcil_aggregator.store import audit
from fcil_aggregator.store.state_folder import open_fleet
from fcil_learning.evaluation.quality import Estimate
from fcil_proto.commands.display import print_table, printable, size

_T = TypeVar("_T")
_MOST_PROBLEMS, _MOST_CONFUSIONS = 20, 5
_UNMEASURED = "not measured yet"


def _show(
    arguments: Namespace, read: Callable[[sa.Connection], _T], show: Callable[[_T], None]
) -> None:
    with open_fleet(arguments.state) as database, database.snapshot() as db:
        found = read(db)
    if arguments.json:
        print_json(found)
    else:
        show(found)


def status(arguments: Namespace) -> None:
    _show(arguments, statuses.read, lambda found: _print_status(found, Advice(arguments.state)))


def _print_status(found: FleetStatus, advice: Advice) -> None:
    print(f"A {found.method} fleet, {'serving' if found.serving else 'not serving'}.")
    print(f"Privacy: {found.privacy.described()}.")
    print(f"Devices: {found.online} of {found.devices} online.")
    in_round = "" if found.round is None else f", round {found.round}"
    print(f"Task {found.task}: {found.task_state}{in_round}.")
    for head in (head for head in found.heads if head.in_force):
        restored = f", restored from {head.restored_from}" if head.restored_from else ""
        print(f"Head: version {head.version}, with {head.classes} classes{restored}.")
    if found.privacy.mode == "floor":
        _print_quality(found.quality)
    else:
        print("Accuracy: not measured, since a masked fleet's devices send no scores.")
    if found.upgrade:
        print(f"Upgrade: {found.upgrade}.")
    if found.dropped:
        print(f"Dropped: {sum(item.images for item in found.dropped)} images.")
    if found.expired:
        print(f"Aged out by max_age: {sum(item.images for item in found.expired)} images.")
        _print_remedies([advice.for_expired(found.expired)])
    for name, images in found.blocked.items():
        print(printable(f"Blocked: {name}, with {images} images."))
    if found.bytes_since is not None:
        counts = f"{size(found.bytes_in)} in, {size(found.bytes_out)} out"
        print(f"Bytes since it started, at {moment(found.bytes_since)}: {counts}.")
    if found.classes:
        _print_classes(found)
    if waiting := found.privacy.waiting:
        rows = [(name, *msgspec.structs.astuple(item)) for name, item in waiting.items()]
        titles = ["Waiting for a batch", "Views", "Devices", "Lacks views", "Lacks devices"]
        print_table(titles, rows)
    _print_remedies(advice.next_steps(found))
    problems = advice.problems(found)
    for problem in problems[:_MOST_PROBLEMS]:
        print(printable(problem.text))
        _print_remedies(problem.remedies)
    if len(problems) > _MOST_PROBLEMS:
        print(f"--json and the status page have {len(problems) - _MOST_PROBLEMS} more.")


def _print_classes(found: FleetStatus) -> None:
    titles = ["Class", "Images", "Views"] + (["Accuracy"] if found.privacy.mode == "floor" else [])
    rows = [
        (name, about["samples"], found.views[name], _estimate(found.quality.classes.get(name)))
        for name, about in found.classes.items()
    ]
    print_table(titles, [row[: len(titles)] for row in rows])


def _print_quality(quality: Quality) -> None:
    whole = Estimate(quality.accuracy, quality.low, quality.high, quality.views)
    basis = f", from {quality.views} recent views" if quality.accuracy is not None else ""
    trend = f"; {quality.trend}" if quality.trend else ""
    scope = f" up to task {quality.measured_task}" if basis else ""
    print(f"Accuracy{scope}: {_estimate(whole)}{basis}{trend}.")
    if basis and quality.unmeasured_task is not None:
        print(f"  The head of task {quality.unmeasured_task}: {_UNMEASURED}.")
    if quality.upgrade:
        before, after = _estimate(quality.upgrade.before), _estimate(quality.upgrade.after)
        print(f"  Before the upgrade: {before}. After it: {after}.")
    for item in quality.confusions[:_MOST_CONFUSIONS]:
        print(printable(f"  {item.share:.0f}% of {item.label!r} is taken for {item.taken_for!r}."))


def _print_remedies(remedies: list[Remedy]) -> None:
    for remedy in remedies:
        print(f"  {remedy.when}: {remedy.command}")


def _estimate(estimate: Estimate | None) -> str:
    if estimate is None or estimate.accuracy is None:
        return _UNMEASURED
    return f"{estimate.accuracy:.1f}% ({estimate.low:.0f} to {estimate.high:.0f})"


def devices(arguments: Namespace) -> None:
    def show(found: list[DeviceStatus]) -> None:
        rows = [
            (
                d.id[:8],
                d.name,
                _state(d),
                _estimate(d.quality),
                size(d.bytes_up),
                size(d.bytes_down),
            )
            for d in found
        ]
        print_table(["Device", "Name", "State", "Accuracy", "Up", "Down"], rows)

    _show(arguments, statuses.devices_with_quality, show)


def _state(device: DeviceStatus) -> str:
    state = "online" if device.online else f"seen {moment(device.seen)}"
    notes = [
        "revoked" if device.revoked else state,
        device.cloned_from and f"cloned from {device.cloned_from[:8]}",
        device.misses_rounds and "misses rounds",
        device.extractor_problem and "cannot use an extractor",
    ]
    return "; ".join(str(note) for note in notes if note)


def heads(arguments: Namespace) -> None:
    def show(found: list[statuses.HeadStatus]) -> None:
        rows = [
            (
                f"{head.version}, in force" if head.in_force else head.version,
                moment(head.created),
                head.tasks - 1,
                head.classes,
                head.restored_from or "",
            )
            for head in found
        ]
        print_table(["Version", "Made", "Last task", "Classes", "Restored from"], rows)

    _show(arguments, statuses.heads, show)


def log(arguments: Namespace) -> None:
    def show(found: list[audit.Event]) -> None:
        for event in reversed(found):
            what = f"{event.action}: {event.detail}" if event.detail else event.action
            print(printable(f"{moment(event.time)}  {event.actor:10}  {what}"))

    _show(arguments, lambda db: audit.events(db, arguments.last), show)
