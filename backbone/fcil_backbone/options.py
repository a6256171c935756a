"""Command-line options that more than one training command has."""

import argparse
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar, get_args, get_type_hints

from fcil_backbone.presets import (
    FEDERATED_FCS,
    FEDERATED_PRESETS,
    PAPERS_PRESET,
    QUICK_PRESET,
    TUNING_PRESET,
    FederatedPreset,
)
from fcil_backbone.settings import Recipe, SettingsGroup
from fcil_export.settings import DEFAULT_WEIGHTS, FeatureSet
from fcil_proto.errors import InputError

_Group = TypeVar("_Group", bound=SettingsGroup)


def add_settings(parser: argparse.ArgumentParser, kind: type[SettingsGroup], title: str) -> None:
    """Add one option for each field of `kind`. An option left out keeps the preset's value."""
    group = parser.add_argument_group(f"{title} (the preset gives the defaults)")
    fields = get_type_hints(kind, include_extras=True)
    for name in kind.__struct_fields__:
        field_type, meta = get_args(fields[name])
        choices = [str(choice) for choice in get_args(field_type) if not isinstance(choice, type)]
        how: dict[str, Any] = {"choices": choices} if choices else {"metavar": "VALUE"}
        if field_type is bool:
            how = {"action": argparse.BooleanOptionalAction}
        group.add_argument(f"--{name.replace('_', '-')}", help=meta.description, **how)


def chosen(preset: _Group, arguments: argparse.Namespace) -> _Group:
    """Return `preset` with the options that were given."""
    given = {name: getattr(arguments, name) for name in preset.__struct_fields__}
    return preset.changed(**{name: value for name, value in given.items() if value is not None})


def add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        type=Path,
        required=True,
        metavar="PATH",
        help="train/CLASS/ and test/CLASS/, or CIFAR-100 or TinyImageNet as distributed",
    )
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="for checkpoints and results; the same command resumes from it",
    )
    parser.add_argument(
        "--first-task-from",
        type=Path,
        metavar="DIR",
        help="reuse the first task of another run, if it had the same data and settings",
    )
    parser.add_argument("--int8", action="store_true", help="export in int8, not float32")


def add_preset(parser: argparse.ArgumentParser, names: Collection[str], default: str) -> None:
    """Add the option --preset.

    `default` tells the user what happens without the option, whose value is then None.
    """
    parser.add_argument(
        "--preset", choices=names, metavar="NAME", help=f"{', '.join(names)} (default: {default})"
    )


def add_recipe(parser: argparse.ArgumentParser) -> None:
    default = f"{QUICK_PRESET}; {TUNING_PRESET} with --weights; {PAPERS_PRESET} with --fcs"
    add_preset(parser, FEDERATED_PRESETS, default)
    parser.add_argument(
        "--weights",
        metavar="HUB_NAME_OR_FILE",
        help="fine-tune this ResNet-18, such as timm/resnet18.tv_in1k (default: from scratch)",
    )
    parser.add_argument("--fcs", action="store_true", help="train by FCS's first-stage recipe")
    add_settings(parser, Recipe, "recipe")


def chosen_preset(arguments: argparse.Namespace) -> FederatedPreset:
    ours = TUNING_PRESET if arguments.weights else QUICK_PRESET
    name = arguments.preset or (PAPERS_PRESET if arguments.fcs else ours)
    if name == TUNING_PRESET and not arguments.weights:
        raise InputError(f"The preset {name} tunes a network. Add --weights {DEFAULT_WEIGHTS}.")
    return FEDERATED_PRESETS[name]


def chosen_recipe(arguments: argparse.Namespace) -> Recipe:
    preset = chosen_preset(arguments).recipe
    return chosen(preset.changed(**FEDERATED_FCS) if arguments.fcs else preset, arguments)


def add_processor(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--processor", help="cpu, cuda or cuda:N (default: cuda if it works, else cpu)"
    )


def add_hardware(parser: argparse.ArgumentParser) -> None:
    add_processor(parser)
    parser.add_argument(
        "--precision",
        choices=["float32", "bfloat16"],
        help="of the convolutions in training (default: bfloat16 if the processor has it)",
    )


def add_features(parser: argparse.ArgumentParser, default: FeatureSet | None) -> None:
    parser.add_argument(
        "--features",
        choices=get_args(FeatureSet),
        default=default,
        help=f"what the extractor puts out (default: {default or 'as its recipe says'})",
    )
