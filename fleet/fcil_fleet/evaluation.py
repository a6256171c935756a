"""Scoring a fleet's kept heads on labelled images, with the extractors that the fleet stores."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import sqlalchemy as sa

from fcil_aggregator.admin import head_choice
from fcil_aggregator.store import classes, fleet, heads
from fcil_aggregator.store.heads import HeadRow
from fcil_aggregator.store.state_folder import open_fleet
from fcil_edge.folders import ClassFolders, class_folders
from fcil_edge.inference.extractor import Extractor
from fcil_fleet.reporting.class_scores import ClassScore, class_scores
from fcil_learning.predicting.classifier import Classifier
from fcil_proto.arrays import Floats
from fcil_proto.commands.display import track
from fcil_proto.errors import ImageError, InputError, StateError
from fcil_proto.head import Head
from fcil_proto.messages import Model
from fcil_proto.names import clean_name, name_key


class HeadEvaluation(msgspec.Struct):
    """One head's scores. Accuracies are in percent.

    `accuracy` is over the `images` of the classes that the head has, and None if there are none.
    `overall_accuracy` counts the images of the others as wrong. `missing` counts them by class.
    """

    version: int
    in_force: bool
    created: float
    restored_from: int | None
    images: int
    accuracy: float | None
    overall_accuracy: float
    missing: dict[str, int]
    classes: list[ClassScore]


class Evaluation(msgspec.Struct):
    """The scores of a fleet's heads.

    `heads` is newest first. `notes` tells of the files that were left out.
    """

    heads: list[HeadEvaluation]
    notes: list[str]


class _CurrentNames:
    """A lookup of a class's name as the fleet has it today, after any renames and merges."""

    def __init__(self, db: sa.Connection) -> None:
        in_use = {name_key(row.name): row.name for row in classes.rows(db).values()}
        self._by_key = in_use | classes.aliases(db)

    def of(self, names: Iterable[str]) -> list[str]:
        """Return each name as the fleet has it today.

        A name that the fleet does not have keeps the spelling in which it first came.
        """
        return [self._by_key.setdefault(name_key(name), clean_name(name)) for name in names]


@dataclass(frozen=True)
class _StoredHeads:
    """A fleet's stored heads. `extractors` has the file for each space."""

    models: dict[HeadRow, Model]
    tag_in_force: int
    extractors: dict[str, bytes]
    names: _CurrentNames


def evaluate(
    folder: Path, state: Path, versions: Sequence[int] = (), threads: int = 1
) -> Evaluation:
    """Score the heads with these versions, or all that are kept, on the images in folder/CLASS/.

    Raises InputError for a folder with no readable image or a version that is not kept, and
    StateError if `state` holds no fleet, or the fleet has no head.
    """
    found = class_folders(folder)
    with open_fleet(state) as database, database.snapshot() as db:
        stored = _read_heads(db, versions)
    scores, unreadable = [], []
    for space, file in stored.extractors.items():
        features, labels, errors = _embed(Extractor(file, threads), found)
        unreadable += [f"Left out an image. {error}" for error in errors]
        truth = stored.names.of(labels)
        scores += [
            _score(stored, row, features, truth) for row in stored.models if row.space == space
        ]
    scores.sort(key=lambda score: -score.version)
    return Evaluation(scores, [*found.notes(), *dict.fromkeys(unreadable)])


def _read_heads(db: sa.Connection, versions: Sequence[int]) -> _StoredHeads:
    kept, row = heads.rows(db), fleet.read(db)
    if not kept:
        raise StateError("The fleet has no head yet. Teach a device first.")
    chosen = [head_choice.find(kept, version) for version in versions] or kept
    models = {about: head.model for about in chosen if (head := heads.load(db, about.tag))}
    # Several precisions of a network share a space. The one that devices were last given wins.
    files = sorted(
        fleet.extractors(db).values(),
        key=lambda file: (file.sha256 == row.extractor, file.sha256 == row.previous),
    )
    hashes = {file.space: file.sha256 for file in files}
    spaces = {about.space for about in chosen}
    extractors = {space: fleet.extractor_data(db, hashes.get(space, "")) for space in spaces}
    return _StoredHeads(models, row.head, extractors, _CurrentNames(db))


def _embed(extractor: Extractor, found: ClassFolders) -> tuple[Floats, list[str], list[ImageError]]:
    """Return the features [N, D] and labels of the readable images, and the others' errors."""
    features, labels, errors = [], [], []
    results = extractor.stream(found.paths)
    for label, result in zip(track(found.labels, "Features"), results, strict=True):
        if isinstance(result, ImageError):
            errors.append(result)
        else:
            features.append(result)
            labels.append(label)
    if not features:
        raise InputError(f"None of the {len(errors)} images can be read. {errors[0]}")
    return np.array(features), labels, errors


def _score(
    stored: _StoredHeads, row: HeadRow, features: Floats, truth: list[str]
) -> HeadEvaluation:
    head = Head(stored.models[row])
    # Classes that have been merged since the head was made are one class here.
    answers = stored.names.of(head.names)
    places = {name: place for place, name in enumerate(dict.fromkeys(answers))}
    known = [index for index, name in enumerate(truth) if name in places]
    confusion = np.zeros((len(places), len(places)), int)
    if known:
        best, _ = Classifier.of(head).best(features[known])
        for index, answer in zip(known, best, strict=True):
            confusion[places[truth[index]], places[answers[answer]]] += 1
    right = int(confusion.trace())
    return HeadEvaluation(
        version=row.version,
        in_force=row.tag == stored.tag_in_force,
        created=row.created,
        restored_from=row.restored_from,
        images=len(known),
        accuracy=100 * right / len(known) if known else None,
        overall_accuracy=100 * right / len(truth),
        missing=Counter(name for name in truth if name not in places),
        classes=class_scores(list(places), confusion),
    )
