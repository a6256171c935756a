"""Features like an extractor's, for tests of the learner that need no images."""

import numpy as np

from fcil_learning.heads.statistics import statistics_of
from fcil_learning.methods import method_named
from fcil_learning.methods.base import Job, build_alone
from fcil_learning.predicting.classifier import Classifier
from fcil_learning.predicting.taught import TaughtRows
from fcil_proto.head import transform


class World:
    """Classes "00", "01" and so on. They share a covariance with a few wide directions.

    With the defaults, two images of a class are about as alike as two photos.
    """

    def __init__(self, classes=6, dim=400, separation=0.2, seed=0, noise=0.8):
        self.rng = rng = np.random.default_rng(seed)
        self.names, self.dim, self._noise = [f"{n:02}" for n in range(classes)], dim, noise
        self._centres = 0.7 + separation * rng.normal(size=(classes, dim))
        self._wide = rng.normal(size=(8, dim)) / 8

    def draw(self, label, count):
        """Raw features [count, dim]."""
        offsets = self.rng.normal(size=(count, 8)) @ self._wide
        offsets += self.rng.normal(size=(count, self.dim))
        return np.maximum(self._centres[label] + self._noise * offsets, 0).astype("f4")

    def frames(self, feature, count, shake=0.1):
        """Of one scene. A `shake` of 0.1 is a hand-held camera's, and 0.02 a fixed one's."""
        return (feature * np.exp(3 * shake * self.rng.normal(size=(count, self.dim)))).astype("f4")

    def head(self, counts):
        """The fleet's head from so many images of each of the first classes."""
        return fleet_head({self.names[n]: self.draw(n, count) for n, count in enumerate(counts)})

    def recalls(self, classifier, labels=None, change=lambda features: features):
        """In percent, for each class."""
        if not isinstance(classifier, Classifier):
            classifier = Classifier.of(classifier)
        names = np.array(classifier.names)
        return np.array(
            [
                100 * np.mean(names[classifier.best(change(self.draw(n, 400)))[0]] == self.names[n])
                for n in labels or range(len(names))
            ]
        )


def statistics(by_class, kind="sqrt-l2"):
    """Of raw features by class name, in groups of five."""
    groups = {}
    for name, features in by_class.items():
        parts = np.array_split(transform(features, kind), max(1, len(features) // 5))
        means = np.array([part.mean(axis=0) for part in parts])
        groups[name] = means, np.array([len(part) for part in parts], "f4")
    return statistics_of(groups)


def fleet_head(by_class, kind="sqrt-l2", method="fclpf-warm"):
    return build_alone(method_named(method), Job(statistics(by_class, kind), "", kind)).head


def taught(name, features, *, views=None, kind="sqrt-l2", in_head=False):
    """A row for each raw feature. They are distinct views, unless they share `views`."""
    ones = np.ones(len(features), "f4")
    shares = ones if views is None else ones * views / len(ones)
    return TaughtRows(name, transform(features, kind), shares, ones, in_head)
