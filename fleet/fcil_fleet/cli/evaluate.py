"""`fcil-fleet evaluate`: its options, and what it prints."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from fcil_proto.commands.display import print_table, printable
from fcil_proto.commands.running import positive

if TYPE_CHECKING:
    from fcil_fleet.evaluation import HeadEvaluation

_NAMED_MISSING = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="FOLDER", help="test images, as FOLDER/CLASS/image")
    add("--state", type=Path, required=True, metavar="DIR", help="the aggregator's state folder")
    add(
        "--head",
        type=positive,
        nargs="+",
        action="extend",
        default=[],
        metavar="VERSION",
        help="one or more; a single one is shown by class (default: every kept head)",
    )
    add("--threads", type=positive, default=1, metavar="N", help="for inference (default: 1)")
    add("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> None:
    from fcil_aggregator.commands.common import print_json
    from fcil_fleet.evaluation import evaluate
    from fcil_fleet.reporting.class_scores import print_class_scores

    found = evaluate(arguments.folder, arguments.state, arguments.head, arguments.threads)
    for note in found.notes:
        print(printable(note), file=sys.stderr)
    if arguments.json:
        print_json(found)
        return
    _print_heads(found.heads)
    if len(found.heads) > 1:
        print("--head VERSION shows each class, and what it is taken for.")
    elif found.heads[0].classes:
        print()
        print_class_scores(found.heads[0].classes)


def _print_heads(scores: list["HeadEvaluation"]) -> None:
    from fcil_aggregator.commands.common import moment

    rows = [
        (
            f"{score.version}, in force" if score.in_force else score.version,
            moment(score.created),
            score.images,
            "none" if score.accuracy is None else f"{score.accuracy:.1f}",
            len(score.missing),
            f"{score.overall_accuracy:.1f}",
        )
        for score in scores
    ]
    print_table(["Head", "Made", "Images", "Accuracy", "Classes lacking", "On all images"], rows)
    lacking: dict[tuple[str, ...], list[str]] = {}
    for score in (score for score in scores if score.missing):
        lacking.setdefault(tuple(score.missing), []).append(str(score.version))
    for names, versions in lacking.items():
        who = f"Heads {', '.join(versions)} lack" if versions[1:] else f"Head {versions[0]} lacks"
        rest = names[_NAMED_MISSING:]
        more = f", and {len(rest)} more that --json lists" if rest else ""
        print(printable(f"{who} {', '.join(map(repr, names[:_NAMED_MISSING]))}{more}."))
