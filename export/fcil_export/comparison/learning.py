"""What a fleet would make of some features: its head, that head's accuracy, and a task's bytes.

The fleet is one device that runs the `prototypes` method, with the real learner and messages.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from fcil_edge.device import FLOOR
from fcil_learning.heads.statistics import statistics_of
from fcil_learning.methods.base import Job, build_alone
from fcil_learning.methods.prototypes import Prototypes
from fcil_learning.predicting.classifier import Classifier
from fcil_proto.arrays import Array, Floats
from fcil_proto.codec import encode
from fcil_proto.head import Head, transform
from fcil_proto.means import about_centre
from fcil_proto.messages import SHORT_ID_BYTES, Contribute, Groups

FOLDS = 5
LEAST_CLASS_IMAGES = -(-FLOOR * FOLDS // (FOLDS - 1))
"""The fewest images of a class that still fill a group with a fold held out."""
_MOST_NEW_CLASSES = 10
_METHOD = Prototypes()

ClassFeatures = Mapping[str, Floats]
"""The raw features [N, D] of each class."""


def learn_head(classes: ClassFeatures, space: str, previous: Head | None = None) -> Head:
    """Return the head that an aggregator builds from the classes' group means, after `previous`."""
    received = {
        groups.name: (groups.means.values(), np.array(groups.views, np.float32))
        for groups in _groups(classes)
    }
    job = Job(statistics_of(received), space, _METHOD.transform, previous=previous)
    outcome = build_alone(_METHOD, job)
    assert outcome is not None  # This method never waits for devices.
    return outcome.head


def named_rightly(head: Head, classes: ClassFeatures) -> int:
    """Count the features that `head` puts in their own class."""
    classifier = Classifier.of(head)
    return sum(
        int(np.sum(classifier.best(features)[0] == head.names.index(name)))
        for name, features in classes.items()
    )


def cross_validated_accuracy(classes: ClassFeatures, space: str) -> float:
    """Return the percent right, with each feature named by a head that was learned without it.

    A fold is a run of consecutive rows, which keeps most of a camera's repeated frames together.
    """
    folds = {name: np.array_split(features, FOLDS) for name, features in classes.items()}
    right = 0
    for fold in range(FOLDS):
        taught = {name: np.vstack(own[:fold] + own[fold + 1 :]) for name, own in folds.items()}
        held_out = {name: own[fold] for name, own in folds.items()}
        right += named_rightly(learn_head(taught, space), held_out)
    return 100 * right / sum(map(len, classes.values()))


def new_classes(names: Sequence[str]) -> Sequence[str]:
    """Return the classes that the measured task adds: the last ten, or the last half."""
    return names[-min(_MOST_NEW_CLASSES, len(names) // 2) :]


def task_bytes(classes: ClassFeatures, space: str) -> tuple[int, int]:
    """Return the bytes up and down for a device that teaches `new_classes` and gets the head."""
    new = {name: classes[name] for name in new_classes(list(classes))}
    held = learn_head({name: classes[name] for name in classes if name not in new}, space)
    contributions = (Contribute(bytes(16), space, (groups,)) for groups in _groups(new))
    up = sum(len(encode(about_centre(message, held))) for message in contributions)
    return up, len(encode(learn_head(classes, space, held).without(held.digests, held)))


def _groups(classes: ClassFeatures) -> list[Groups]:
    """Return each class in as many groups as a device's floor allows, with every image a view."""
    result = []
    for name, features in classes.items():
        count = min(len(features) // FLOOR, _METHOD.groups)
        members = np.array_split(transform(features, _METHOD.transform), count)
        means = Array.of(np.array([rows.mean(axis=0) for rows in members]), _METHOD.bits)
        ids = tuple(number.to_bytes(SHORT_ID_BYTES) for number in range(count))
        result.append(Groups(name, ids, tuple(map(len, members)), means))
    return result
