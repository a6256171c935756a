"""Each class's accuracy, and what it is taken for, from a confusion matrix."""

from collections.abc import Sequence

import msgspec
import numpy as np

from fcil_proto.arrays import Ints
from fcil_proto.commands.display import print_table

_SHOWN_MISTAKES = 3


class ClassScore(msgspec.Struct):
    """One class's test results. `accuracy` is in percent.

    `taken_for` counts the images that were given each other name, most first.
    """

    name: str = msgspec.field(name="class")
    images: int
    accuracy: float
    taken_for: dict[str, int]

    def main_mistakes(self) -> list[tuple[str, float]]:
        """Return the commonest wrong names, each with its percentage of the class's images."""
        commonest = list(self.taken_for.items())[:_SHOWN_MISTAKES]
        return [(name, 100 * count / self.images) for name, count in commonest]


def class_scores(names: Sequence[str], confusion: Ints) -> list[ClassScore]:
    """Score the classes that have images, weakest first. `confusion` is [true, predicted]."""
    scores = []
    for own, row in enumerate(confusion):
        if images := int(row.sum()):
            given = np.flatnonzero(row)
            ranked = given[np.argsort(-row[given], kind="stable")]
            taken_for = {names[other]: int(row[other]) for other in ranked if other != own}
            scores.append(ClassScore(names[own], images, 100 * int(row[own]) / images, taken_for))
    return sorted(scores, key=lambda score: score.accuracy)


def print_class_scores(scores: Sequence[ClassScore]) -> None:
    def mistakes(score: ClassScore) -> str:
        return ", ".join(f"{name!r} {share:.0f}%" for name, share in score.main_mistakes())

    print_table(
        ["Class", "Images", "Accuracy", "Taken for"],
        [(score.name, score.images, f"{score.accuracy:.1f}", mistakes(score)) for score in scores],
    )
