"""The results of a comparison, and how they are printed."""

import math

import msgspec

from fcil_proto.commands.display import print_table, printable, size


class Measured(msgspec.Struct):
    """One extractor. `accuracy` is in percent, and `images_per_second` is of one thread's CPU."""

    name: str
    command: str
    precision: str
    features: int
    accuracy: float
    images_per_second: float
    file_bytes: int
    bytes_up: int
    bytes_down: int
    bytes_per_task: int


class Skipped(msgspec.Struct):
    """An extractor that could not be fetched, exported or run."""

    name: str
    reason: str


class Comparison(msgspec.Struct):
    """The results of a comparison.

    The measured task adds `new_classes`, which makes `classes`. `notes` say what is left out.
    """

    images: int
    classes: int
    new_classes: int
    provider: str
    extractors: list[Measured]
    skipped: list[Skipped]
    notes: list[str]


def print_comparison(comparison: Comparison) -> None:
    header = ["Extractor", "Precision", "Accuracy", "Images/s", "File", "Bytes a task"]
    print_table(header, map(_row, comparison.extractors))
    share = max(item.accuracy for item in comparison.extractors) / 100
    error = 100 * math.sqrt(share * (1 - share) / comparison.images)
    lines = [
        "",
        f"Accuracy is held out, on {comparison.images:,} images of {comparison.classes} classes; "
        f"the best has a standard error of {error:.1f} points.",
        f"Speed is of one thread of this machine, with the {comparison.provider!r} provider.",
        f"A task is one device teaching {comparison.new_classes} of the classes and getting the "
        "head, with no rounds.",
        *comparison.notes,
        *(f"Skipped {item.name}: {item.reason}" for item in comparison.skipped),
    ]
    for item in comparison.extractors:
        lines += ["", f"# {item.name}", item.command]
    print("\n".join(map(printable, lines)))


def _row(item: Measured) -> list[str]:
    scores = f"{item.accuracy:.1f}%", f"{item.images_per_second:.0f}"
    return [item.name, item.precision, *scores, size(item.file_bytes), size(item.bytes_per_task)]
