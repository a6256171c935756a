"""The options of `fcil-edge`. Each subcommand is a function of its name in another module."""

import argparse
import warnings
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from fcil_edge.cli import privacy_options, serving
from fcil_edge.inference.providers import PROVIDERS
from fcil_proto.commands.running import positive, run

_MODULES = {
    "teaching": (
        *("learn", "correct", "unlearn", "set_sharing", "rename_class", "undo", "relabel"),
        *("sync", "leave", "calibrate"),
    ),
    "listing": ("progress", "additions"),
    "predicting": ("predict", "evaluate", "watch"),
    "bench": ("bench",),
    "features": ("features",),
}


def _run_command(arguments: argparse.Namespace) -> None:
    """Its module is loaded only now, so that `--help` does not wait for numpy."""
    command = arguments.command.replace("-", "_")
    module = next(name for name, own in _MODULES.items() if command in own)
    getattr(import_module(f"fcil_edge.cli.{module}"), command)(arguments)


def main(argv: Sequence[str] | None = None) -> None:
    # They are about damaged metadata or a great size, and name no file.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    parser = argparse.ArgumentParser(prog="fcil-edge", description="Run one device of a fleet.")
    parser.set_defaults(run=_run_command)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str, *, online: bool = False) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        add = sub.add_argument
        add("--state", type=Path, required=name != "bench", metavar="DIR", help="the state folder")
        add("--extractor", type=Path, metavar="FILE", help="use this file instead of a download")
        add("--threads", type=positive, default=1, metavar="N", help="for inference (default: 1)")
        add("--provider", choices=PROVIDERS, default="cpu", help="(default: cpu)")
        add("--json", action="store_true", help="print JSON")
        if online:
            add("--join", metavar="CODE", help="needed the first time; or set FCIL_JOIN")
            add("--address", metavar="HOST:PORT", help="the aggregator's new address")
            add("--name", default="", help="what the operator sees this device as")
            add("--timeout", type=float, default=300, metavar="SECONDS", help="(default: 300)")
            add("--no-rounds", action="store_true", help="share means, but no updates or scores")
            privacy_options.add_to(sub)
        if online or name == "progress":
            add("--floor", type=positive, default=5, metavar="N", help="least views in a group (5)")
        if online and name not in ("sync", "leave"):
            add("--offline", action="store_true", help="do not sync")
        return sub

    paths: dict[str, Any] = {"type": Path, "metavar": "PATH", "help": "images or folders"}
    learn = command("learn", "learn FOLDER/CLASS/image, then sync", online=True)
    learn.add_argument("folder", type=Path, metavar="FOLDER")
    summary = "the class of all of it; FOLDER may then be one image or a video file"
    learn.add_argument("--label", metavar="NAME", help=summary)
    learn.add_argument("--subject", metavar="TEXT", help="each class's images show this one thing")
    learn.add_argument("--private", action="store_true", help="use them here, and never share them")
    learn.add_argument("--addition", type=positive, metavar="N", help="go on with this addition")
    correct = command("correct", "give learned images another label, then sync", online=True)
    correct.add_argument("paths", nargs="+", **paths)
    correct.add_argument("--label", required=True, metavar="NAME", help="their right class")
    unlearn = command("unlearn", "take back images or a whole class, then sync", online=True)
    unlearn.add_argument("paths", nargs="*", **paths)
    unlearn.add_argument("--class", dest="label", metavar="NAME", help="all that was taught of it")
    summary = "choose what may leave the device of a class, then sync"
    add = command("set-sharing", summary, online=True).add_argument
    add("label", metavar="CLASS")
    add(
        "sharing",
        choices=("private", "blended", "open"),
        help="nothing, means of at least --floor views, or each view by itself",
    )
    add = command(
        "rename-class", "rename a class on this device, then sync", online=True
    ).add_argument
    add("label", metavar="CLASS")
    add("new_label", metavar="NEW_NAME", help="it may be another class's")
    number: dict[str, Any] = {"type": positive, "metavar": "N", "help": "from `additions`"}
    undo = command("undo", "take back what one `learn` brought, then sync", online=True)
    undo.add_argument("addition", **number)
    summary = "move what one `learn` brought to another class, then sync"
    add = command("relabel", summary, online=True).add_argument
    add("addition", **number)
    add("label", metavar="CLASS")
    command("additions", "list what each of the latest calls of `learn` brought")
    command("progress", "list the classes taught here, their sharing, and what each still needs")
    command("sync", "share what is held, and fetch the fleet's head", online=True)
    summary = "leave the fleet, keeping all that was taught here; `sync --join` then joins another"
    add = command("leave", summary, online=True).add_argument
    add("--withdraw", action="store_true", help="first take it all out of the fleet's heads")
    predict = command("predict", "name images, offline")
    predict.add_argument("paths", nargs="+", **paths)
    predict.add_argument("--top", type=positive, default=1, metavar="K", help="labels to give")
    summary = "set this site's limit for `unknown`, from unlabelled images of known classes"
    calibrate = command("calibrate", summary)
    add = calibrate.add_argument
    add("paths", nargs="+", **paths)
    add("--rate", type=float, default=0.05, help="the share that may be unknown (default: 0.05)")
    evaluate = command("evaluate", "score the head on FOLDER/CLASS/image, class by class")
    evaluate.add_argument("folder", type=Path, metavar="FOLDER")
    watch = command("watch", "print a line whenever a stream's steady answer changes")
    summary = "a video file, a camera's number, or an RTSP or HTTP address; or set FCIL_SOURCE"
    watch.add_argument("source", nargs="?", metavar="SOURCE", help=summary)
    summary = "how long an answer must last (default: 0.8)"
    watch.add_argument("--steady", type=float, default=0.8, metavar="SECONDS", help=summary)
    for seeing in learn, correct, unlearn, predict, calibrate, evaluate, watch:
        seeing.add_argument(
            "--region",
            nargs=4,
            type=float,
            metavar=("L", "T", "R", "B"),
            help="use only this part: its left, top, right and bottom, as shares from 0 to 1",
        )
    for choosing in predict, evaluate:
        choosing.add_argument(
            "--classes", nargs="+", metavar="NAME", help="choose among these only"
        )
    bench = command("bench", "measure this device, with the extractor in --state or --extractor")
    bench.add_argument("--classes", type=positive, default=100, metavar="N", help="(default: 100)")
    bench.add_argument("--images", type=positive, default=200, metavar="N", help="(default: 200)")
    summary = "write the features of images to a .npy file"
    add = commands.add_parser("features", help=summary, description=summary).add_argument
    add("paths", nargs="+", **paths)
    add("--extractor", type=Path, required=True, metavar="FILE")
    add("-o", "--output", type=Path, required=True, metavar="FILE.npy")
    add("--most", type=positive, metavar="N", help="take an even sample of this many")
    add("--threads", type=positive, default=1, metavar="N", help="for inference (default: 1)")
    add("--provider", choices=PROVIDERS, default="cpu", help="(default: cpu)")
    serving.add_command(commands)
    run(parser, "cpu", argv)
