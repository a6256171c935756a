"""The subcommands that take data out of heads and put it back, or choose the head in force."""

from argparse import Namespace
from collections import Counter
from typing import Any

from fcil_aggregator.admin.portions import Portion
from fcil_aggregator.commands.common import operating, print_json
from fcil_aggregator.store import classes
from fcil_aggregator.store.groups import LedgerState
from fcil_proto.commands.display import print_table, printable


def drop(arguments: Namespace) -> None:
    with operating(arguments, changes_head=not arguments.dry_run) as operator:
        with operator.database.snapshot() as db:
            views = Counter({row.name: row.views for row in classes.rows(db).values()})
        found = operator.drop(**_criteria(arguments))
    _report(arguments, found, "drop", "Dropped")
    if arguments.json or not found:
        return
    in_heads = [item for item in found if item.reason == LedgerState.KEPT]
    for item in in_heads:
        views[item.class_name] -= item.views + item.other_views
    if emptied := sorted({item.class_name for item in in_heads if views[item.class_name] <= 0}):
        print(printable(f"That leaves heads with nothing of: {', '.join(emptied)}."))
    if not arguments.dry_run:
        print("`aggregator accept`, with their device, class or tasks, takes them in again.")


def accept(arguments: Namespace) -> None:
    with operating(arguments, changes_head=not arguments.dry_run) as operator:
        found = operator.accept(**_criteria(arguments))
    _report(arguments, found, "accept", "Accepted")


def _criteria(arguments: Namespace) -> dict[str, Any]:
    names = "device", "class_name", "task", "before_task", "older_than", "set_aside", "dry_run"
    return {name: getattr(arguments, name) for name in names}


def _report(arguments: Namespace, found: list[Portion], verb: str, done: str) -> None:
    if arguments.json:
        print_json(found)
    elif not found:
        print(f"There is nothing like that to {verb}.")
    else:
        rows = [
            (item.device_name, item.class_name, _tasks(item), item.images, item.reason)
            for item in found
        ]
        print_table(
            ["Device", "Class", "Tasks", "Images", "Is" if arguments.dry_run else "Was"], rows
        )
        images = sum(item.images for item in found)
        amount = f"{images} images"
        if others := sum(item.other_views for item in found):
            amount += f", and {others} other views that are in the same batches"
        would = f"This would {verb} {amount}. Nothing has changed."
        print(would if arguments.dry_run else f"{done} {amount}.")


def _tasks(item: Portion) -> str:
    first, last = item.first_task, item.last_task
    return str(first) if first == last else f"{first} to {last}"


def rollback(arguments: Namespace) -> None:
    with operating(arguments) as operator:
        version = operator.roll_back(arguments.to)
    print(
        f"Head {version} is the fleet's again, until the next task closes. The ledger is "
        "unchanged: `aggregator pin` holds the head, and `aggregator drop` leaves bad data out."
    )


def pin(arguments: Namespace) -> None:
    with operating(arguments) as operator:
        version = operator.pin(arguments.version)
    print(f"Head {version} stays in force until `aggregator unpin`. Learning goes on behind it.")


def unpin(arguments: Namespace) -> None:
    with operating(arguments, changes_head=True) as operator:
        was_pinned = operator.unpin()
    print("The newest head is in force." if was_pinned else "No head was pinned.")
