"""The options of `aggregator`. What each subcommand does is in `commands`."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fcil_aggregator.durations import seconds_of
from fcil_learning.methods.registry import DEFAULT_METHOD, METHOD_HELP
from fcil_proto.commands.running import CommandParser, Handler, LazyHandlers, positive, run
from fcil_proto.errors import InputError

if TYPE_CHECKING:
    from fcil_aggregator.commands import helper, managing, repair, showing
else:
    helper = LazyHandlers("fcil_aggregator.commands.helper")
    managing = LazyHandlers("fcil_aggregator.commands.managing")
    repair = LazyHandlers("fcil_aggregator.commands.repair")
    showing = LazyHandlers("fcil_aggregator.commands.showing")


def _duration(text: str) -> float:
    try:
        return seconds_of(text)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _task(text: str) -> int:
    if not text.isdecimal() or len(text) > 9:
        raise argparse.ArgumentTypeError(f"{text!r} is not a task's number")
    return int(text)


def _command(group: Any, name: str, summary: str, handler: Handler) -> Any:
    """Add a subcommand that has --state, and return the function that adds its other options."""
    parser = group.add_parser(name, help=summary, description=summary)
    parser.add_argument("--state", type=Path, required=True, metavar="DIR", help="the state folder")
    parser.set_defaults(run=handler)
    return parser.add_argument


def main(argv: Sequence[str] | None = None) -> None:
    run(make_parser(), "server", argv)


def make_parser() -> argparse.ArgumentParser:
    parser = CommandParser(prog="aggregator", description="Serve and operate a fleet.")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    _serving(commands)
    _showing(commands)
    _access(commands)
    _repair(commands)
    _learning(commands)
    _helper(commands)
    return parser


def _serving(commands: Any) -> None:
    add = _command(
        commands, "serve", "serve a fleet, starting it if the folder is new", managing.serve
    )
    add("--extractor", metavar="FILE", help="from fcil-export; needed the first time")
    add("--features", type=positive, metavar="N", help="start a fleet of plain vectors instead")
    add("--space", metavar="NAME", help="with --features: what devices call their embedding")
    add("--listen", metavar="HOST:PORT", help="where it listens (default: 127.0.0.1:8765)")
    add("--address", metavar="HOST:PORT", help="where devices reach it, if that differs")
    add("--method", metavar="NAME", help=f"{METHOD_HELP} (default: {DEFAULT_METHOD})")
    add("--config", type=Path, metavar="FILE.toml", help="more settings; options override it")
    add(
        "--monitor", metavar="HOST:PORT", help="health, metrics and the page (default: a free port)"
    )
    add("--database", metavar="URL", help="postgresql://…; or set FCIL_DATABASE")
    add("--prototypes", type=Path, metavar="FILE", help="start from fcil-backbone's classes")
    add("--helper", metavar="CODE", help="start a masked fleet; or set FCIL_PAIRING")
    add("--epsilon", type=float, metavar="E", help="with --helper: add differential privacy")
    add("--public", metavar="FOLDER", help="with --epsilon: public images, or their features' .npy")
    add("--verbose", action="store_true", help="log every device that connects")
    add = _command(commands, "page", "print a link to the live status page", managing.page)
    add(
        "--expires",
        type=_duration,
        default="1d",
        metavar="TIME",
        help="how long the link lasts (default: 1d)",
    )
    add = _command(
        commands, "backup", "copy the fleet to one file, even while it is serving", managing.backup
    )
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="the file to write")
    add = _command(commands, "restore", "make a new state folder from a backup", managing.restore)
    add("backup", type=Path, metavar="FILE", help="from `backup`")
    add("--database", metavar="URL", help="restore into PostgreSQL; or set FCIL_DATABASE")


def _helper(commands: Any) -> None:
    summary = "serve as the second server of masked sums, or give out its codes"
    parser = commands.add_parser("helper", help=summary, description=summary)
    parser.set_defaults(run=helper.serve)
    add = parser.add_argument
    add("--state", type=Path, metavar="DIR", help="the helper's own folder")
    add(
        "--listen",
        default="127.0.0.1:8767",
        metavar="HOST:PORT",
        help="where it listens (default: %(default)s)",
    )
    add("--batch-views", type=positive, metavar="N", help="least views in a batch (default: 10)")
    add("--batch-devices", type=positive, metavar="N", help="least devices in one (default: 3)")
    actions = parser.add_subparsers(metavar="[ACTION]")
    add = _command(actions, "pair", "print the code for `serve --helper`", helper.pair)
    add("--address", metavar="HOST:PORT", help="where the aggregator reaches the helper")
    add = _command(actions, "invite", "print a code for one device", helper.invite)
    add("--name", default="", help="what `helper devices` calls it")
    add("--count", type=positive, default=1, metavar="N", help="codes, a line each (default: 1)")
    _command(actions, "devices", "list the codes given out", helper.devices)(
        "--json", action="store_true", help="print JSON"
    )
    _command(actions, "terms", "show the fleet's id, ε and extractors", helper.terms)
    _command(actions, "approve", "agree to a change of the fleet's terms", helper.approve)(
        "terms", metavar="ID", help="from `helper terms`"
    )
    _command(actions, "revoke", "void a device's code", helper.revoke)(
        "device", metavar="DEVICE", help="a name, or an id's start"
    )


def _showing(commands: Any) -> None:
    for name, summary, handler in (
        (
            "status",
            "show the fleet: how good it is, what is wrong, and what mends it",
            showing.status,
        ),
        ("devices", "list the devices", showing.devices),
        ("heads", "list the kept heads", showing.heads),
        ("log", "list operators' actions and automatic decisions", showing.log),
    ):
        add = _command(commands, name, summary, handler)
        add("--json", action="store_true", help="print JSON")
        if name == "log":
            add(
                "--last",
                type=positive,
                default=100,
                metavar="N",
                help="how many to list (default: 100)",
            )


def _repair(commands: Any) -> None:
    for name, summary, handler in (
        ("drop", "leave data out of heads, until it is accepted", repair.drop),
        ("accept", "take in data that was dropped, set aside or aged out", repair.accept),
    ):
        add = _command(commands, name, summary, handler)
        add("--device", metavar="DEVICE", help="a name, or an id's start")
        add("--class", dest="class_name", metavar="NAME", help="only this class")
        add("--task", type=_task, metavar="N", help="only what came in this task")
        add("--before-task", type=_task, metavar="N", help="only what came in earlier tasks")
        add("--older-than", metavar="TIME", help="only what is older; the units are s, m, h and d")
        add("--set-aside", action="store_true", help="only what the aggregator has set aside")
        add("--dry-run", action="store_true", help="only say what would change")
        add("--json", action="store_true", help="print JSON")
    add = _command(commands, "rollback", "publish an earlier head again", repair.rollback)
    add(
        "--to",
        type=positive,
        metavar="VERSION",
        help="a kept head (default: the one before the newest)",
    )
    add = _command(commands, "pin", "hold a head in force while learning goes on", repair.pin)
    add(
        "version",
        type=positive,
        nargs="?",
        metavar="VERSION",
        help="a kept head (default: the one in force)",
    )
    _command(commands, "unpin", "put the newest head in force", repair.unpin)


def _access(commands: Any) -> None:
    add = _command(commands, "invite", "print a join code", managing.invite)
    add("--address", metavar="HOST:PORT", help="where devices reach the aggregator")
    add(
        "--expires",
        type=_duration,
        default="1d",
        metavar="TIME",
        help="how long the code lasts (default: 1d)",
    )
    add("--uses", type=positive, metavar="N", help="devices that it admits (default: any number)")
    _command(
        commands, "withdraw", "void every join code and page link; members stay", managing.withdraw
    )
    for name, summary, handler in (
        ("revoke", "shut a device out, keeping what it taught", managing.revoke),
        ("forget", "shut a device out, and delete all that came from it", managing.forget),
    ):
        add = _command(commands, name, summary, handler)
        add("device", metavar="DEVICE", help="a name, or an id's start")
        if name == "forget":
            add("--dry-run", action="store_true", help="only say what would be deleted")


def _learning(commands: Any) -> None:
    def group(name: str, summary: str) -> Any:
        return commands.add_parser(name, help=summary, description=summary).add_subparsers(
            metavar="ACTION", required=True
        )

    classes = group("class", "rename, merge, split, remove or block classes")
    add = _command(classes, "rename", "give a class a new name", managing.rename)
    add("name", help="the class")
    add("new_name", help="what to call it")
    add = _command(classes, "merge", "make one class part of another", managing.merge)
    add("name", help="the class that goes")
    add("into", help="the class that stays")
    for name, summary, handler in [
        ("split", "undo the merge of a class into another", managing.split),
        ("remove", "delete a class and its data", managing.remove),
        ("block", "keep a class out of heads, whoever teaches it", managing.block),
        ("unblock", "take a blocked class in again", managing.unblock),
    ]:
        add = _command(classes, name, summary, handler)
        add("name", help="the class")
    tasks = group("task", "open or close a task by hand")
    _command(tasks, "open", "hold the current task open", managing.open_task)
    _command(tasks, "close", "close the current task, and make its head", managing.close_task)
    add = _command(commands, "upgrade", "move the fleet to a new extractor", managing.upgrade)
    add("--extractor", type=Path, metavar="FILE", help="the new one")
    add("--no-refine", action="store_true", help="stop running both once the fleet has moved")
    add("--rollback", action="store_true", help="call the upgrade off, or undo the last one")
    add = _command(
        commands, "train", "train a whole network on devices that have torch", managing.train
    )
    add("--start", type=Path, required=True, metavar="FILE", help="from `fcil-backbone start`")
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="rewritten each round")
    add("--rounds", type=positive, required=True, metavar="N", help="in all")
    add(
        "--fraction", type=float, default=0.1, metavar="F", help="of devices a round (default: 0.1)"
    )
    add("--seed", type=int, default=0, metavar="N", help="for sampling devices")
