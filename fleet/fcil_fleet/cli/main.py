"""The options of `fcil-fleet`. What each subcommand does is in `commands`."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fcil_fleet.cli import demo, evaluate, load, samples, train
from fcil_learning.methods.registry import METHOD_HELP, METHOD_NAMES, method_named
from fcil_proto.commands.running import CommandParser, Handler, LazyHandlers, positive, run
from fcil_proto.errors import InputError

if TYPE_CHECKING:
    from fcil_fleet.cli import commands
else:
    commands = LazyHandlers("fcil_fleet.cli.commands")

_ALPHA_HELP = "of the Dirichlet split; smaller puts each class on fewer devices (default: 1)"
_LINK_HELP = "nb-iot, lte-m, 3g, satellite, wi-fi, or rate=KBIT_S,latency=S[,outage=S,period=S]"


def main(argv: Sequence[str] | None = None) -> None:
    run(make_parser(), "fleet", argv)


def make_parser() -> argparse.ArgumentParser:
    parser = CommandParser(prog="fcil-fleet", description="Simulate and measure fleets.")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)

    def command(name: str, summary: str, handler: Handler) -> argparse.ArgumentParser:
        added = subparsers.add_parser(name, help=summary, description=summary)
        added.set_defaults(run=handler)
        return added

    summary = "start a fleet of two devices: teach one from a camera, and watch the other learn"
    demo.add_arguments(command("demo", summary, demo.run))
    summary = "write scikit-learn's digits as images, for the tutorial"
    samples.add_arguments(command("samples", summary, samples.run))
    summary = "run real devices against a real aggregator, and score them"
    _simulate(command("simulate", summary, commands.simulate))
    summary = "score a fleet's kept heads on test images"
    evaluate.add_arguments(command("evaluate", summary, evaluate.run))
    _cost(command("cost", "work out bytes and time, with no data", commands.cost))
    load.add_arguments(command("load", "put an aggregator under many light devices", load.run))
    summary = "train an extractor across a fleet, then learn the later tasks"
    train.add_arguments(command("train", summary, train.run))
    return parser


def _method(name: str) -> str:
    try:
        method_named(name)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return name


def _simulate(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--data",
        type=Path,
        metavar="PATH",
        help="train/CLASS/ and test/CLASS/, or FILE.npz of vectors (default: digits)",
    )
    add(
        "--split",
        choices=("dirichlet", "folders"),
        help="folders: a device for each train/SITE/ (default: train_device, or else dirichlet)",
    )
    add(
        "--scenario",
        metavar="50+5x10",
        help="50 classes, then 5 tasks of 10; or each task's classes, as in 20,5,12 "
        "(default: half, then up to 5 tasks)",
    )
    add(
        "--devices",
        type=positive,
        metavar="N",
        help="how many to run (default: 50, or fewer on little data)",
    )
    add("--alpha", type=float, default=1.0, metavar="A", help=_ALPHA_HELP)
    add(
        "--method",
        nargs="+",
        action="extend",
        type=_method,
        metavar="NAME",
        help=f"one or more of {METHOD_HELP} (default: the first)",
    )
    add(
        "--extractor",
        type=Path,
        metavar="FILE",
        help="from fcil-export (default: export ResNet-18 in int8)",
    )
    add(
        "--seed", type=int, nargs="+", action="extend", metavar="N", help="one or more (default: 0)"
    )
    add("--out", type=Path, metavar="DIR", help="receives results.json, report.html and CSV files")
    add("--order-seed", type=int, metavar="N", help="shuffle the classes (default: name order)")
    add("--per-class", type=positive, metavar="N", help="use only N training images of each class")
    add("--validation", action="store_true", help="score on a tenth of the training images")
    add(
        "--floor",
        type=positive,
        metavar="N",
        help="least views in a group (default: 5, and 1 for the paper's methods)",
    )
    add("--config", type=Path, metavar="FILE.toml", help="the aggregator's settings")
    add(
        "--ray",
        nargs="?",
        const="local",
        metavar="ADDRESS",
        help="spread the work over Ray, which is started on loopback if no address is given; "
        "only that has been tested",
    )
    add = parser.add_argument_group("privacy").add_argument
    add(
        "--privacy",
        nargs="+",
        action="extend",
        choices=("floor", "masked"),
        help="masked runs a helper too; give both to compare them (default: floor)",
    )
    add("--epsilon", type=float, metavar="E", help="masked sums with differential privacy")
    add = parser.add_argument_group("a new extractor on the way").add_argument
    add("--upgrade-to", type=Path, metavar="FILE", help="change to this extractor on the way")
    add("--upgrade-at", type=int, default=1, metavar="TASK", help="when to do that (default: 1)")
    add("--no-refine", action="store_false", dest="upgrade_refine", help="pair only until the move")
    add = parser.add_argument_group("teaching as people do").add_argument
    add(
        "--burst",
        type=positive,
        default=1,
        metavar="N",
        help="teach each image as N hand-held frames",
    )
    add(
        "--wrong-labels",
        type=float,
        default=0.0,
        metavar="SHARE",
        help="of training images that get another label of their task",
    )
    add(
        "--thin",
        type=float,
        default=0.0,
        metavar="SHARE",
        help="of classes that have few images, all on one device",
    )
    add(
        "--thin-images",
        type=positive,
        default=5,
        metavar="N",
        help="that each such class has (default: 5)",
    )
    add(
        "--dim-sites",
        type=float,
        default=0.0,
        metavar="SHARE",
        help="of devices and test images that are darker, tinted and blurred",
    )
    add = parser.add_argument_group("links and devices").add_argument
    add("--link", metavar="PROFILE", help=f"model each task's time on a link: {_LINK_HELP}")
    add("--throttle", action="store_true", help="really slow each link, and time each task")
    add(
        "--dropout",
        type=float,
        default=0.0,
        metavar="SHARE",
        help="of devices that are offline in each task, and bring their images later",
    )
    add(
        "--slow",
        type=float,
        default=0.0,
        metavar="SHARE",
        help="of devices whose computing is modelled as slower",
    )
    add(
        "--slowdown",
        type=float,
        default=10.0,
        metavar="TIMES",
        help="how much slower (default: 10)",
    )


def _cost(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--classes", type=positive, default=100, metavar="N", help="after the task (default: 100)")
    add("--new-classes", type=positive, metavar="N", help="in the task (default: a tenth)")
    add("--images", type=positive, default=500, metavar="N", help="of each class (default: 500)")
    add(
        "--features",
        type=positive,
        default=1408,
        metavar="N",
        help="values in a feature (default: 1408)",
    )
    add("--devices", type=positive, default=50, metavar="N", help="in the fleet (default: 50)")
    add("--alpha", type=float, default=1.0, metavar="A", help=_ALPHA_HELP)
    add(
        "--method",
        nargs="+",
        type=_method,
        default=METHOD_NAMES[:3],
        metavar="NAME",
        help=f"one or more of {METHOD_HELP} (default: the first three)",
    )
    add("--link", default="lte-m", metavar="PROFILE", help=f"{_LINK_HELP} (default: lte-m)")
    add(
        "--tasks-per-month",
        type=positive,
        default=30,
        metavar="N",
        help="for the monthly figures (default: 30)",
    )
    add("--json", action="store_true", help="print JSON")
