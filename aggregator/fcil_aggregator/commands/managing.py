"""The subcommands that serve a fleet, admit devices, and manage its classes, tasks and files."""

import os
from argparse import Namespace

from fcil_aggregator.admin import backup as backups
from fcil_aggregator.admin.operator import Forgotten
from fcil_aggregator.commands.common import database_url, operating
from fcil_aggregator.settings import make_settings, read_values
from fcil_proto.commands.display import printable, progress_bars
from fcil_proto.errors import InputError

_SERVE_OPTIONS = (
    *("extractor", "features", "space", "listen", "address", "method", "monitor"),
    *("epsilon", "public"),
)


def serve(arguments: Namespace) -> None:
    from fcil_aggregator.serving import process

    values = read_values(arguments.config) if arguments.config else {}
    given = {key: getattr(arguments, key) for key in _SERVE_OPTIONS}
    given["database"] = database_url(arguments)
    given["helper"] = arguments.helper or os.environ.get("FCIL_PAIRING")
    values |= {key: value for key, value in given.items() if value not in (None, "")}
    settings = make_settings(values)
    process.serve(arguments.state, settings, arguments.prototypes, verbose=arguments.verbose)


def invite(arguments: Namespace) -> None:
    with operating(arguments) as operator:
        print(operator.invite(arguments.address, arguments.expires, arguments.uses))


def page(arguments: Namespace) -> None:
    with operating(arguments) as operator:
        print(operator.page(arguments.expires))


def withdraw(arguments: Namespace) -> None:
    with operating(arguments) as operator:
        print(f"Withdrew {operator.withdraw_invites()} join codes and page links.")


def revoke(arguments: Namespace) -> None:
    with operating(arguments) as operator:
        print(
            "Revoked", ", ".join(device[:8] for device in operator.revoke(arguments.device)) + "."
        )


def forget(arguments: Namespace) -> None:
    with operating(arguments, changes_head=not arguments.dry_run) as operator:
        forgotten = operator.forget(arguments.device, dry_run=arguments.dry_run)
    if arguments.dry_run:
        _say_cost_of_forgetting(forgotten)
        return
    print("The device is revoked. Its contributions, the residual and all earlier heads are gone.")
    if forgotten.other_views:
        print(f"So are {forgotten.other_views} views of other devices, which were in its batches.")
    if forgotten.ended_a_pin:
        print("The pinned head was one of them, so no head is pinned now.")
    if not forgotten.is_whole:
        print("An upgrade's calibration is kept: too few paired groups are left to fit it again.")


def _say_cost_of_forgetting(cost: Forgotten) -> None:
    print(
        f"This would revoke the device, and delete its {cost.images} images, the residual and all "
        "earlier heads."
    )
    if cost.other_views:
        print(f"{cost.other_views} views of other devices are in its batches, and would go too.")
    if cost.ended_a_pin:
        print("No head would be pinned.")
    if not cost.is_whole:
        print("An upgrade's calibration would be kept: too few paired groups would be left.")
    print("Nothing has changed.")


def rename(arguments: Namespace) -> None:
    with operating(arguments, changes_head=True) as operator:
        operator.rename_class(arguments.name, arguments.new_name)
    print(printable(f"Renamed {arguments.name} to {arguments.new_name}."))


def merge(arguments: Namespace) -> None:
    with operating(arguments, changes_head=True) as operator:
        operator.merge_classes(arguments.name, arguments.into)
    print(printable(f"Merged {arguments.name} into {arguments.into}."))


def split(arguments: Namespace) -> None:
    with operating(arguments, changes_head=True) as operator:
        operator.split_class(arguments.name)
    print(printable(f"{arguments.name} is a class of its own again."))


def remove(arguments: Namespace) -> None:
    with operating(arguments, changes_head=True) as operator:
        operator.remove_class(arguments.name)
    print(printable(f"Removed {arguments.name}."))


def block(arguments: Namespace) -> None:
    with operating(arguments, changes_head=True) as operator:
        is_known = operator.block_class(arguments.name)
    print(printable(f"{arguments.name} stays out of heads until `aggregator class unblock`."))
    if not is_known:
        print("The fleet has no class of that name now. If it should, check the spelling.")


def unblock(arguments: Namespace) -> None:
    with operating(arguments, changes_head=True) as operator:
        operator.unblock_class(arguments.name)
    print(printable(f"Unblocked {arguments.name}."))


def open_task(arguments: Namespace) -> None:
    with operating(arguments) as operator:
        print(f"Task {operator.open_task()} stays open until `aggregator task close`.")


def close_task(arguments: Namespace) -> None:
    with operating(arguments, changes_head=True) as operator:
        task = operator.close_task()
    print(
        "The task has no data, so there is nothing to close."
        if task is None
        else f"Closed task {task}."
    )


def upgrade(arguments: Namespace) -> None:
    if arguments.rollback == (arguments.extractor is not None):
        raise InputError("Give either --extractor FILE or --rollback.")
    with operating(arguments, changes_head=True) as operator:
        if arguments.rollback:
            print(operator.roll_back_upgrade())
        elif operator.upgrade(arguments.extractor, refine=not arguments.no_refine):
            print("The fleet is on the new extractor.")
        else:
            print(
                "Devices will now run both extractors on the images that they learn, new or known. "
                "The fleet moves over once they have shared enough, or learned all their images "
                "again; "
                "`aggregator status` tells how far it is."
            )


def backup(arguments: Namespace) -> None:
    backups.back_up(arguments.state, arguments.output)
    print(f"Wrote {arguments.output}. It holds the fleet's keys, so keep it private.")


def restore(arguments: Namespace) -> None:
    backups.restore(arguments.backup, arguments.state, database_url(arguments))
    print(
        "Restored. Serve it, and repeat any revoke, forget, drop or class change since the backup."
    )


def train(arguments: Namespace) -> None:
    from fcil_aggregator.admin.network_training import train_network

    print("Each round waits for a device that can train: see `fcil-backbone device`.", flush=True)
    with progress_bars() as bars:
        bar = bars.add_task("Rounds", total=arguments.rounds)
        train_network(
            arguments.state,
            arguments.start,
            arguments.output,
            rounds=arguments.rounds,
            fraction=arguments.fraction,
            seed=arguments.seed,
            progress=lambda done: bars.update(bar, completed=done),
        )
    print(f"Wrote {arguments.output}.")
