"""The `fcil-export` command."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

import msgspec

from fcil_edge.inference.providers import PROVIDERS
from fcil_export.presets import PRESETS, with_preset
from fcil_export.settings import (
    COMPARED_IMAGES,
    DEFAULT_ARCHITECTURE,
    DEFAULT_SIZE,
    DEFAULT_WEIGHTS,
    FeatureSet,
    Layout,
)
from fcil_proto.commands.running import CommandParser, positive, run
from fcil_proto.errors import InputError
from fcil_proto.extractor import Fit, Interpolation, Precision, Preprocessing


def main(argv: Sequence[str] | None = None) -> None:
    run(make_parser(), "export", argv)


def make_parser() -> argparse.ArgumentParser:
    parser = CommandParser(
        prog="fcil-export",
        description="Write one verified ONNX file: a fleet's extractor, or a whole classifier.",
        # Only what was given is passed on, so that options which do not apply can be refused.
        argument_default=argparse.SUPPRESS,
    )
    parser.set_defaults(run=_export)
    add = parser.add_argument
    result = parser.add_mutually_exclusive_group(required=True)
    result.add_argument("-o", "--output", type=Path, metavar="FILE", help="the file to write")
    result.add_argument(
        "--compare",
        type=Path,
        metavar="FOLDER",
        help="write nothing, and measure several extractors on the images in FOLDER/CLASS/",
    )
    add(
        "--preset",
        choices=PRESETS,
        help="default: ResNet-18; fast: MobileNetV4, at about twice the speed",
    )
    add(
        "--weights",
        metavar="HUB_NAME_OR_FILE",
        help=f"a timm model, a checkpoint, or your own .onnx model (default: {DEFAULT_WEIGHTS})",
    )
    add("--size", type=positive, metavar="N", help=f"input side in px (default: {DEFAULT_SIZE})")
    add(
        "--calibration",
        type=Path,
        metavar="FOLDER",
        help="a few hundred images like the fleet's; makes the extractor int8",
    )
    add(
        "--features",
        choices=get_args(FeatureSet),
        help="last: the final layer; wide (default): earlier stages too; "
        "fast: wide, without the network's last layers; halves: for a narrow ResNet",
    )
    add(
        "--precision",
        choices=get_args(Precision),
        help="fp16 is for GPUs (default: int8 with --calibration, else float32)",
    )
    add(
        "--fit",
        choices=get_args(Fit),
        help="crop (default) keeps an image's centre square; stretch keeps all of it",
    )
    add(
        "--interpolation",
        choices=get_args(Interpolation),
        help="for resizing images (default: bicubic)",
    )
    add(
        "--value-range",
        type=float,
        nargs=2,
        metavar=("BLACK", "WHITE"),
        help="for images of more than 8 bits (default: found from --calibration, else their depth)",
    )
    add(
        "--architecture",
        metavar="TIMM_NAME",
        help=f"the model that a checkpoint belongs to (default: {DEFAULT_ARCHITECTURE})",
    )

    add = parser.add_argument_group(
        "your own ONNX model",
        "It takes (pixel / 255 - mean) / std. Give --size and, unless it takes uint8, --mean "
        "and --std.",
    ).add_argument
    add("--mean", type=float, nargs=3, metavar=("R", "G", "B"), help="subtracted from pixel / 255")
    add("--std", type=float, nargs=3, metavar=("R", "G", "B"), help="then divides that")
    add("--layout", choices=get_args(Layout), help="the order of its axes (default: nchw)")
    add("--bgr", action="store_true", help="it takes blue, green, red")

    add = parser.add_argument_group("a classifier instead of an extractor").add_argument
    add(
        "--classifier",
        type=Path,
        metavar="DEVICE_STATE",
        help="join the extractor and the fleet's head from a device's state folder",
    )
    add("--own", action="store_true", help="the device's own head, which holds its private data")

    add = parser.add_argument_group("with --compare").add_argument
    add("--images", type=positive, metavar="N", help=f"use up to N (default: {COMPARED_IMAGES})")
    add("--provider", choices=PROVIDERS, help="what runs the extractors (default: cpu)")
    add("--json", action="store_true", help="print JSON")
    return parser


def _export(arguments: argparse.Namespace) -> None:
    options = dict(vars(arguments))
    del options["run"]
    if "compare" in options:
        _compare(options)
        return
    _refuse(options, ["images", "provider", "json"], "without --compare")
    if "classifier" in options:
        _export_classifier(options)
    else:
        _refuse(options, ["own"], "without --classifier")
        _export_extractor(with_preset(options))


def _compare(options: dict[str, Any]) -> None:
    folder, as_json = options.pop("compare"), options.pop("json", False)
    preprocessing = _take_preprocessing(options)
    _refuse(
        options, [key for key in options if key not in ("images", "provider")], "with --compare"
    )
    from fcil_export.comparison.compare import compare
    from fcil_export.comparison.report import print_comparison

    comparison = compare(folder, preprocessing=preprocessing, **options)
    if as_json:
        print(json.dumps(msgspec.to_builtins(comparison)))
    else:
        print_comparison(comparison)


def _export_classifier(options: dict[str, Any]) -> None:
    state, output = options.pop("classifier"), options.pop("output")
    own = options.pop("own", False)
    _refuse(options, list(options), "with --classifier")
    from fcil_export.classifier import export_classifier

    print(f"Wrote {output}: {len(export_classifier(state, output, own=own))} classes.")
    if own:
        print("It holds private data: the device's private and unshared images went into it.")


def _export_extractor(options: dict[str, Any]) -> None:
    from fcil_edge.folders import image_files

    options["preprocessing"] = _take_preprocessing(options)
    if "calibration" in options:
        options["calibration"] = image_files(options["calibration"])
    weights = options.get("weights", DEFAULT_WEIGHTS)
    if weights.lower().endswith(".onnx"):
        _refuse(options, ["features", "architecture"], "to an ONNX model")
        if "size" not in options:
            raise InputError("State the ONNX model's preprocessing with --size, --mean and --std.")
        from fcil_export.own_model import export_onnx

        report = export_onnx(Path(options.pop("weights")), **options)
    else:
        _refuse(options, ["mean", "std", "layout", "bgr"], "unless --weights is an ONNX model")
        if not Path(weights).is_file():
            when = f"unless --weights is a checkpoint file, and there is no file {weights}"
            _refuse(options, ["architecture"], when)
        from fcil_export.export import export_extractor

        report = export_extractor(**options)
    print(report)


def _take_preprocessing(options: dict[str, Any]) -> Preprocessing:
    if "value_range" in options:
        options["value_range"] = tuple(options["value_range"])
    stated = {key: options.pop(key) for key in Preprocessing.__struct_fields__ if key in options}
    return Preprocessing(**stated)


def _refuse(options: dict[str, Any], names: list[str], when: str) -> None:
    for name in names:
        if name in options:
            raise InputError(f"--{name.replace('_', '-')} does not apply {when}. Leave it out.")
