"""The subcommands that list what a device was taught. They run beside the device's own app."""

import json
from argparse import Namespace
from collections.abc import Iterable
from contextlib import closing
from dataclasses import asdict
from datetime import datetime

from fcil_edge.cli.inputs import existing_state
from fcil_edge.storage.store import DeviceStore
from fcil_edge.teaching import class_changes
from fcil_edge.teaching import progress as reporting
from fcil_edge.teaching.results import Addition, LeftOut, Progress
from fcil_proto.commands.display import print_table, printable

_SHOWN_LABELS = 3
_REASONS = {
    "removed": "removed by the operator",
    "dropped": "dropped by the operator",
    "expired": "aged out, since the fleet has newer ones",
    "blocked": "left out, since the operator has blocked the class",
    "disputed": "set aside, since the rest of the fleet disagrees",
    "harmful": "set aside, since they do not fit what the fleet knows",
    "no_room": "held, since the fleet has no room for the class",
    "pin": "not in the head, which the operator has pinned",
    "rollback": "not in the head, which the operator has rolled back",
    "untrained": "not in the head, since no device has trained on them yet",
    "extractor": "not in this device's head, since it cannot run the fleet's new extractor",
    "unfilled": "waiting for other devices to teach the class, to fill a batch",
    "helper": "waiting, since the aggregator cannot reach the helper",
    "refused": "refused by the helper. Ask its operator for a new code",
    "impossible": "set aside, since some device sent garbage into their batch",
    "withdrawn": "out of the head, since a piece of their batch was taken back",
    "full": "not in the head, since the fleet has no room for the class",
}


def print_left_out(items: Iterable[LeftOut]) -> None:
    for item in items:
        reason, detail = _REASONS.get(item.reason, item.reason), item.detail
        if detail and item.reason != "no_room":
            detail = f"They look like {detail!r}."
        print(printable(f"{item.name}: {item.images} images are {reason}. {detail}".strip()))


def print_learn_again(classes: dict[str, Progress]) -> None:
    for name, own in classes.items():
        if own.learn_again:
            print(printable(f"{name}: learn {own.learn_again} images again, for the upgrade."))


def _read_only(arguments: Namespace) -> closing[DeviceStore]:
    return closing(DeviceStore(existing_state(arguments.state), read_only=True))


def progress(arguments: Namespace) -> None:
    with _read_only(arguments) as store:
        classes = reporting.progress(store, arguments.floor)
    if arguments.json:
        print(json.dumps({name: asdict(about) for name, about in classes.items()}))
    elif not classes:
        print("Nothing has been taught on this device.")
    else:
        rows = [
            (name, own.images, own.views, own.shared_views, own.needed or "", own.sharing)
            for name, own in classes.items()
        ]
        print_table(["Class", "Images", "Views", "Shared views", "Views needed", "Sharing"], rows)
        print_left_out(item for own in classes.values() for item in own.left_out)
        print_learn_again(classes)


def additions(arguments: Namespace) -> None:
    with _read_only(arguments) as store:
        found = class_changes.list_additions(store)
    if arguments.json:
        print(json.dumps([asdict(item) for item in found]))
    elif not found:
        print("This device has no addition to undo or relabel.")
    else:
        columns = ["Addition", "Time", "Class", "Images", "Others that would leave the fleet"]
        print_table(columns, [_row(item) for item in found])


def _row(item: Addition) -> tuple[object, ...]:
    labels = ", ".join(item.labels[:_SHOWN_LABELS])
    if len(item.labels) > _SHOWN_LABELS:
        labels += f" and {len(item.labels) - _SHOWN_LABELS} more"
    time = f"{datetime.fromtimestamp(item.time).astimezone():%Y-%m-%d %H:%M}"
    others = item.others_withdrawn + item.other_views_withdrawn
    return item.id, time, labels, item.images, others or ""
