"""The options of `fcil-backbone`. What each subcommand does is in `commands`."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fcil_backbone import options
from fcil_backbone.presets import FCS_PRESETS, PAPERS_PRESET
from fcil_backbone.settings import MIN_GROUP, FcsTraining, Study
from fcil_proto.commands import running as command

if TYPE_CHECKING:
    from fcil_backbone import commands
else:
    commands = command.LazyHandlers("fcil_backbone.commands")


def main(argv: Sequence[str] | None = None) -> None:
    command.run(make_parser(), "export", argv)


def make_parser() -> argparse.ArgumentParser:
    parser = command.CommandParser(
        prog="fcil-backbone",
        description="Train an extractor: in one place by FCS, or across a fleet's devices.",
    )
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, add_arguments, handler, summary in (
        ("fcs", _fcs, commands.fcs, "train by FCS, and write an extractor and its prototypes"),
        ("start", _start, commands.start, "write the network that `aggregator train` starts from"),
        (
            "device",
            _device,
            commands.device,
            "run a device that trains the fleet's network on a folder",
        ),
        (
            "evaluate",
            _evaluate,
            commands.evaluate,
            "print the accuracy of a fleet's network on a folder",
        ),
        ("export", _export, commands.export, "freeze a fleet's network into an extractor"),
    ):
        added = subparsers.add_parser(name, help=summary, description=summary)
        added.set_defaults(run=handler)
        add_arguments(added)
    return parser


def _fcs(parser: argparse.ArgumentParser) -> None:
    options.add_run(parser)
    options.add_preset(parser, FCS_PRESETS, PAPERS_PRESET)
    options.add_features(parser, "last")
    options.add_hardware(parser)
    options.add_settings(parser, Study, "data")
    options.add_settings(parser, FcsTraining, "training")


def _start(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--classes",
        type=Path,
        required=True,
        metavar="PATH",
        help="a text file with one class name a line, or a folder of class folders",
    )
    _add_output(parser, "a .safetensors file")
    parser.add_argument("--seed", type=int, default=0, help="of the random weights")
    options.add_recipe(parser)


def _device(parser: argparse.ArgumentParser) -> None:
    _add_folder(parser)
    parser.add_argument("--state", type=Path, required=True, metavar="DIR", help="its own folder")
    parser.add_argument("--join", metavar="CODE", help="from `aggregator invite`, the first time")
    parser.add_argument(
        "--min-images",
        type=command.positive,
        default=MIN_GROUP,
        metavar="N",
        help="sit a round out with fewer images than this (default: %(default)s)",
    )
    options.add_hardware(parser)


def _evaluate(parser: argparse.ArgumentParser) -> None:
    _add_network(parser)
    _add_folder(parser)
    options.add_processor(parser)


def _export(parser: argparse.ArgumentParser) -> None:
    _add_network(parser)
    _add_output(parser, "an .onnx file")
    parser.add_argument(
        "--calibration",
        type=Path,
        metavar="FOLDER",
        help="images like the fleet's, which make the extractor int8",
    )
    options.add_features(parser, None)


def _add_network(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("network", type=Path, help="the file that `aggregator train` wrote")


def _add_folder(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="laid out as FOLDER/CLASS/image")


def _add_output(parser: argparse.ArgumentParser, what: str) -> None:
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help=what)
