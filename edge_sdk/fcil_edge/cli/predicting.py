"""The subcommands that name images. They only read, so they run beside the device's own app."""

import json
import logging
import os
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict

from fcil_edge.cli.inputs import existing_state, images_at, labelled_images, note
from fcil_edge.predictor import Predictor
from fcil_proto.commands.display import print_table, printable, track
from fcil_proto.errors import ImageError, InputError
from fcil_proto.names import name_key

SOURCE_VARIABLE = "FCIL_SOURCE"
"""The environment variable that may name a video source.

Other users of a machine can read a command's arguments, and so any password in them.
"""


def _open(arguments: Namespace) -> Predictor:
    runtime = {"threads": arguments.threads, "provider": arguments.provider}
    return Predictor(existing_state(arguments.state), extractor=arguments.extractor, **runtime)


def predict(arguments: Namespace) -> None:
    paths = images_at(arguments.paths)
    failures = []
    with _open(arguments) as predictor:
        predictions = predictor.predict_all(
            paths, arguments.top, classes=arguments.classes, region=arguments.region
        )
        for path, best in zip(paths, predictions, strict=True):
            if isinstance(best, ImageError):
                failures.append(best)
            elif arguments.json:
                line = {"path": str(path), "label": best.label, "score": best.score}
                print(json.dumps(line | {"unknown": best.unknown, "top": best.top}))
            else:
                labels = ", ".join(f"{label} {score:.0%}" for label, score in best.top)
                print(printable(f"{path}: {labels}{' (unknown)' * best.unknown}"))
    _report(failures)


def watch(arguments: Namespace) -> None:
    name = arguments.source or os.environ.get(SOURCE_VARIABLE)
    if not name:
        raise InputError(f"Give a video file, a camera or an address, or set {SOURCE_VARIABLE}.")
    logging.basicConfig(format="%(message)s", stream=sys.stderr)  # For cuts of the stream.
    with _open(arguments) as predictor:
        if not predictor.classes:
            note("No class is known yet, so nothing is named until one is.")
        source = int(name) if name.isdecimal() else name
        for event in predictor.watch(source, steady=arguments.steady, region=arguments.region):
            answer = "unknown" if event.unknown else f"{event.label} {event.score:.0%}"
            line = json.dumps(asdict(event)) if arguments.json else f"{event.time:.1f} s: {answer}"
            print(printable(line), flush=True)


def evaluate(arguments: Namespace) -> None:
    found = labelled_images(arguments.folder)
    images: Counter[str] = Counter()
    right: Counter[str] = Counter()
    failures = []
    with _open(arguments) as predictor:
        spelling = {name_key(name): name for name in predictor.classes}
        known = set(spelling.values())
        predictions = predictor.predict_all(
            track(found.paths, "Scoring"), 1, classes=arguments.classes, region=arguments.region
        )
        for label, best in zip(found.labels, predictions, strict=True):
            name = spelling.setdefault(name_key(label), label)
            if isinstance(best, ImageError):
                failures.append(best)
            else:
                images[name] += 1
                right[name] += best.label == name
    classes = {
        name: {"images": count, "accuracy": 100 * right[name] / count, "learned": name in known}
        for name, count in images.items()
    }
    overall = 100 * right.total() / max(images.total(), 1)
    if arguments.json:
        print(json.dumps({"accuracy": overall, "images": images.total(), "classes": classes}))
    else:
        rows: list[Iterable[object]] = [
            (name, images[name], f"{about['accuracy']:.1f}%" if about["learned"] else "not learned")
            for name, about in classes.items()
        ]
        print_table(
            ["Class", "Images", "Right"], [*rows, ("All", images.total(), f"{overall:.1f}%")]
        )
    _report(failures)


def _report(failures: Sequence[ImageError]) -> None:
    for failure in failures[:-1]:
        note(str(failure))
    if failures:
        raise failures[-1]
