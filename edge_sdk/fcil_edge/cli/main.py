"""The options of `fcil-edge`. What each subcommand does is in the modules beside this one."""

import argparse
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fcil_edge.cli import privacy_options, serving
from fcil_edge.inference.providers import PROVIDERS
from fcil_proto.commands.running import CommandParser, Handler, LazyHandlers, positive, run

if TYPE_CHECKING:
    from fcil_edge.cli import bench, features, listing, predicting, teaching
else:
    bench = LazyHandlers("fcil_edge.cli.bench")
    features = LazyHandlers("fcil_edge.cli.features")
    listing = LazyHandlers("fcil_edge.cli.listing")
    predicting = LazyHandlers("fcil_edge.cli.predicting")
    teaching = LazyHandlers("fcil_edge.cli.teaching")

_PATHS: dict[str, Any] = {"type": Path, "metavar": "PATH", "help": "images or folders"}
_ADDITION: dict[str, Any] = {"type": positive, "metavar": "N", "help": "from `additions`"}
_REGION: dict[str, Any] = {
    "nargs": 4,
    "type": float,
    "metavar": ("L", "T", "R", "B"),
    "help": "use only this part: its left, top, right and bottom, as shares from 0 to 1",
}
_CLASSES: dict[str, Any] = {"nargs": "+", "metavar": "NAME", "help": "choose among these only"}


def main(argv: Sequence[str] | None = None) -> None:
    # Pillow's warnings are about damaged metadata or a great size, and name no file.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    run(make_parser(), "cpu", argv)


def make_parser() -> argparse.ArgumentParser:
    parser = CommandParser(prog="fcil-edge", description="Run one device of a fleet.")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    _teaching(commands)
    _mending(commands)
    _predicting(commands)
    _measuring(commands)
    serving.add_command(commands)
    return parser


def _command(
    commands: Any, name: str, summary: str, handler: Handler, *, online: bool = False
) -> Any:
    """Add a subcommand that opens a device, and return the function that adds its own options."""
    sub = commands.add_parser(name, help=summary, description=summary)
    sub.set_defaults(run=handler)
    add = sub.add_argument
    add("--state", type=Path, required=name != "bench", metavar="DIR", help="the state folder")
    add("--extractor", type=Path, metavar="FILE", help="use this file instead of a download")
    _runtime_options(add)
    add("--json", action="store_true", help="print JSON")
    if online:
        add("--join", metavar="CODE", help="needed the first time; or set FCIL_JOIN")
        add("--address", metavar="HOST:PORT", help="the aggregator's new address")
        add("--name", default="", help="what the operator sees this device as")
        add(
            "--timeout",
            type=float,
            default=300,
            metavar="SECONDS",
            help="for the sync (default: 300)",
        )
        add("--no-rounds", action="store_true", help="share means, but no updates or scores")
        privacy_options.add_to(sub)
    if online or name == "progress":
        add("--floor", type=positive, default=5, metavar="N", help="least views in a group (5)")
    if online and name not in ("sync", "leave"):
        add("--offline", action="store_true", help="do not sync")
    return add


def _runtime_options(add: Any) -> None:
    add("--threads", type=positive, default=1, metavar="N", help="for inference (default: 1)")
    add(
        "--provider",
        choices=PROVIDERS,
        default="cpu",
        help="what runs the extractor (default: cpu)",
    )


def _teaching(commands: Any) -> None:
    summary = "learn FOLDER/CLASS/image, then sync"
    add = _command(commands, "learn", summary, teaching.learn, online=True)
    add("folder", type=Path, metavar="FOLDER", help="run it again, and only new images count")
    summary = "the class of all of it; FOLDER may then be one image or a video file"
    add("--label", metavar="NAME", help=summary)
    add("--subject", metavar="TEXT", help="each class's images show this one thing")
    add("--private", action="store_true", help="use them here, and never share them")
    add("--addition", type=positive, metavar="N", help="go on with this addition")
    add("--region", **_REGION)
    summary = "choose what may leave the device of a class, then sync"
    add = _command(commands, "set-sharing", summary, teaching.set_sharing, online=True)
    add("label", metavar="CLASS", help="the class")
    add(
        "sharing",
        choices=("private", "blended", "open"),
        help="nothing, means of at least --floor views, or each view by itself",
    )
    summary = "list the classes taught here, their sharing, and what each still needs"
    _command(commands, "progress", summary, listing.progress)
    summary = "share what is held, and fetch the fleet's head"
    _command(commands, "sync", summary, teaching.sync, online=True)
    summary = "leave the fleet, keeping all that was taught here; `sync --join` then joins another"
    add = _command(commands, "leave", summary, teaching.leave, online=True)
    add("--withdraw", action="store_true", help="first take it all out of the fleet's heads")


def _mending(commands: Any) -> None:
    summary = "list what each of the latest calls of `learn` brought"
    _command(commands, "additions", summary, listing.additions)
    summary = "take back what one `learn` brought, then sync"
    add = _command(commands, "undo", summary, teaching.undo, online=True)
    add("addition", **_ADDITION)
    summary = "move what one `learn` brought to another class, then sync"
    add = _command(commands, "relabel", summary, teaching.relabel, online=True)
    add("addition", **_ADDITION)
    add("label", metavar="CLASS", help="the right class")
    summary = "rename a class on this device, then sync"
    add = _command(commands, "rename-class", summary, teaching.rename_class, online=True)
    add("label", metavar="CLASS", help="the class")
    add("new_label", metavar="NEW_NAME", help="it may be another class's")
    summary = "give learned images another label, then sync"
    add = _command(commands, "correct", summary, teaching.correct, online=True)
    add("paths", nargs="+", **_PATHS)
    add("--label", required=True, metavar="NAME", help="their right class")
    add("--region", **_REGION)
    summary = "take back images or a whole class, then sync"
    add = _command(commands, "unlearn", summary, teaching.unlearn, online=True)
    add("paths", nargs="*", **_PATHS)
    add("--class", dest="label", metavar="NAME", help="all that was taught of it")
    add("--region", **_REGION)


def _predicting(commands: Any) -> None:
    add = _command(commands, "predict", "name images, offline", predicting.predict)
    add("paths", nargs="+", **_PATHS)
    add("--top", type=positive, default=1, metavar="K", help="labels to give")
    add("--classes", **_CLASSES)
    add("--region", **_REGION)
    summary = "print a line whenever a stream's steady answer changes"
    add = _command(commands, "watch", summary, predicting.watch)
    summary = "a video file, a camera's number, or an RTSP or HTTP address; or set FCIL_SOURCE"
    add("source", nargs="?", metavar="SOURCE", help=summary)
    summary = "how long an answer must last (default: 0.8)"
    add("--steady", type=float, default=0.8, metavar="SECONDS", help=summary)
    add("--region", **_REGION)
    summary = "set this site's limit for `unknown`, from unlabelled images of known classes"
    add = _command(commands, "calibrate", summary, teaching.calibrate)
    add("paths", nargs="+", **_PATHS)
    add("--rate", type=float, default=0.05, help="the share that may be unknown (default: 0.05)")
    add("--region", **_REGION)


def _measuring(commands: Any) -> None:
    summary = "score the head on FOLDER/CLASS/image, class by class"
    add = _command(commands, "evaluate", summary, predicting.evaluate)
    add("folder", type=Path, metavar="FOLDER", help="test images")
    add("--classes", **_CLASSES)
    add("--region", **_REGION)
    summary = "measure this device, with the extractor in --state or --extractor"
    add = _command(commands, "bench", summary, bench.bench)
    add(
        "--classes",
        type=positive,
        default=100,
        metavar="N",
        help="in the trial head (default: 100)",
    )
    add("--images", type=positive, default=200, metavar="N", help="to time (default: 200)")
    summary = "write the features of images to a .npy file, a row for each in name order"
    sub = commands.add_parser("features", help=summary, description=summary)
    sub.set_defaults(run=features.features)
    add = sub.add_argument
    add("paths", nargs="+", **_PATHS)
    add("--extractor", type=Path, required=True, metavar="FILE", help="from fcil-export")
    add("-o", "--output", type=Path, required=True, metavar="FILE.npy", help="the file to write")
    add("--most", type=positive, metavar="N", help="take an even sample of this many")
    _runtime_options(add)
