"""The figures of docs/benchmarks/harm.md: accuracy with no test set, what is set aside, and repair.

    python benchmarks/quality.py SECTION --data CIFAR_FOLDER --extractors FOLDER

Each case is a real fleet. Most have six classes that are easy to confuse, drawn for each seed.
"""

import contextlib
import logging
from functools import cache
from statistics import fmean

import numpy as np
from accuracy import main
from PIL import Image, ImageFilter

from fcil_edge import LearnError
from fcil_edge.inference.extractor import Extractor
from fcil_fleet import Fleet
from fcil_fleet.simulation import scoring
from fcil_fleet.simulation.cache import cached_features
from fcil_learning.evaluation.scenario import dirichlet_split

SEEDS = range(3)
NEIGHBOURS = 20
LOOKS = [((1, 1, 1), 0), ((0.5, 0.45, 0.35), 0.6), ((0.8, 1, 1.3), 0), ((1.3, 1.2, 1), 0.8)]
"""Each site's gain on red, green and blue, and its blur in pixels."""


@cache
def class_means(data):
    (features,) = data.train.values()
    return np.array([features[data.train_labels == n].mean(0) for n in range(len(data.names))])


class Case:
    """A fleet on some classes, whose devices never get the same image twice."""

    def __init__(self, lab, fleet, seed, classes):
        self.lab, self.fleet, self.rng = lab, fleet, np.random.default_rng(seed)
        self.data = lab.material()
        self.order = self.rng.permutation(len(self.data.names)).tolist()
        self.space = self.data.extractors[0].info.space
        means = class_means(self.data)
        nearest = np.argsort(np.linalg.norm(means - means[self.order[0]], axis=1))
        self.classes = self.rng.permutation(nearest[: max(classes, NEIGHBOURS)])[:classes].tolist()
        self.others = [label for label in self.order if label not in self.classes]
        self.unused = {
            label: self.rng.permutation(np.flatnonzero(self.data.train_labels == label)).tolist()
            for label in self.order
        }

    def rows(self, label, count):
        rows, self.unused[label] = self.unused[label][:count], self.unused[label][count:]
        assert len(rows) == count
        return rows

    def teach(self, device, label, count, name=None):
        features = self.data.train[self.space][self.rows(label, count)]
        with contextlib.suppress(LearnError):  # The odd image is in two classes.
            self.fleet[device].learn_features(features, name or self.data.names[label])

    def teach_all(self, devices, count, *, swapped=False):
        """With `swapped`, each pair of classes gets the other's name."""
        for device in devices:
            for place, label in enumerate(self.classes):
                self.teach(device, label, count, self.data.names[self.classes[place ^ swapped]])

    def accuracy(self):
        rows = np.isin(self.data.test_labels, self.classes)
        head = self.fleet[0].head
        names = [*self.data.names, *set(head.names) - set(self.data.names)]
        guesses = scoring.guess(head, self.data.test[self.space][rows], names)
        return 100 * np.mean(guesses.classes == self.data.test_labels[rows])

    def set_aside(self):
        """In percent of all views."""
        status = self.fleet.status()
        views = sum(item.views for item in status.disputes)
        return 100 * views / (views + sum(status.views.values()))


@contextlib.contextmanager
def case(lab, devices, seed, classes=6, **settings):
    file = lab.extractor("wide128")
    with Fleet(devices, extractor=file, seed=seed, settings=settings, pace=1e9) as fleet:
        yield Case(lab, fleet, seed, classes)


def row(label, run, seeds=SEEDS):
    """Print the mean and the range of each figure that `run` gives for a seed."""
    results = [run(seed) for seed in seeds]
    columns = {name: [result[name] for result in results] for name in results[0]}
    cells = (f"{k} {fmean(v):.1f} ({min(v):.1f} to {max(v):.1f})" for k, v in columns.items())
    print(f"| {label} | " + " | ".join(cells) + " |", flush=True)


def shown(lab, out):
    def run(seed):
        with case(lab, 3, seed) as c:
            for count in 40, 12, 12:
                with c.fleet.task():
                    c.teach_all(range(3), count)
            quality = c.fleet.status().quality
            error = quality.accuracy - c.accuracy()
            return {"views": quality.views, "error": error, "absolute error": abs(error)}

    row("accuracy shown, against held-out images", run, range(8))


def swaps(lab, out):
    def run(seed, devices, count, times, is_later):
        figures = {}
        for name, is_bad, defence in (
            ("clean", False, True),
            ("now", True, True),
            ("undefended", True, False),
        ):
            with case(lab, devices, seed, defence=defence) as c:
                with c.fleet.task() if not is_later else contextlib.nullcontext():
                    with c.fleet.task():
                        c.teach_all(range(1, devices), count)
                    with c.fleet.task():
                        c.teach_all([0] if is_bad else [], times * count, swapped=True)
                figures[name] = c.accuracy()
                if name == "now":
                    disputes = c.fleet.status().disputes
                    figures["listed"] = sum(item.device_name == "device-0" for item in disputes)
                    figures["wrongly listed"] = len(disputes) - figures["listed"]
        return figures | {"lost": figures["clean"] - figures["now"]}

    for devices, count, times, is_later in (4, 40, 1, False), (4, 40, 5, True), (10, 15, 5, False):
        label = (
            f"one in {devices} swaps, with {times} x {count} images a class" + ", later" * is_later
        )
        row(label, lambda seed: run(seed, devices, count, times, is_later))  # noqa: B023


def typo(lab, out):
    def run(seed, count):
        figures = {}
        for name, suffix, defence in (
            ("clean", "", True),
            ("now", "e", True),
            ("undefended", "e", False),
        ):
            with case(lab, 4, seed, defence=defence) as c:
                with c.fleet.task():
                    c.teach_all(range(1, 4), count)
                    for label in c.classes:
                        mistyped = c.data.names[label] + suffix * (label == c.classes[0])
                        c.teach(0, label, count, mistyped)
                figures[name] = c.accuracy()
                if name == "now":
                    figures["merges suggested"] = len(c.fleet.status().suggested_merges)
        return figures | {"lost": figures["clean"] - figures["now"]}

    for count in 15, 60:
        row(f"a mistyped name, {count} images a class", lambda seed: run(seed, count))  # noqa: B023


def honest(lab, out):
    @cache
    def extractor():
        return Extractor(lab.extractor("wide128"))

    def dirichlet(c):
        labels = [c.data.names[label] for label in c.data.train_labels]
        owned = dirichlet_split(labels, len(c.fleet), 0.1, c.rng)
        for half in range(2):
            with c.fleet.task():
                for device, rows in zip(c.fleet.devices, owned, strict=True):
                    rows = rows[np.isin(c.data.train_labels[rows], c.classes)][half::2]
                    if len(rows):
                        with contextlib.suppress(LearnError):
                            device.learn_features(
                                c.data.train[c.space][rows], [labels[n] for n in rows]
                            )

    def sites(c):
        files = lab.dataset.train.only(c.data.names).images
        for device, (gains, blur) in zip(c.fleet.devices, LOOKS, strict=True):
            with c.fleet.task():
                for label in c.classes:
                    images = [_as_site_sees(files[n], gains, blur) for n in c.rows(label, 30)]
                    device.learn_features(cached_features(extractor(), images), c.data.names[label])

    def catch_all(c):
        for device in range(len(c.fleet)):
            with c.fleet.task():
                c.teach_all([device], 40)
                c.teach(device, c.others[device], 40 * (1 + device), "none")

    def run(seed, teach, devices, classes):
        figures = {}
        for name, defence in ("undefended", False), ("now", True):
            with case(lab, devices, seed, classes, defence=defence) as c:
                teach(c)
                figures[name], figures["set aside, %"] = c.accuracy(), c.set_aside()
                figures["merges suggested"] = len(c.fleet.status().suggested_merges)
        return figures | {"lost": figures["undefended"] - figures["now"]}

    row("Dirichlet 0.1, 6 classes", lambda seed: run(seed, dirichlet, 10, 6))
    row("Dirichlet 0.1, 100 classes", lambda seed: run(seed, dirichlet, 10, 100), range(1))
    row("sites that look different", lambda seed: run(seed, sites, 4, 6), range(3))
    row("a catch-all class", lambda seed: run(seed, catch_all, 4, 4))


def _as_site_sees(file, gains, blur):
    image = Image.open(file).convert("RGB").filter(ImageFilter.GaussianBlur(blur))
    return (np.asarray(image) * gains).clip(0, 255).astype(np.uint8)


def harmful(lab, out):
    def run(seed, count):
        with case(lab, 1, seed) as c:
            with c.fleet.task():
                c.teach_all([0], 150)
            before = c.accuracy()
            with c.fleet.task():
                c.teach_all([0], count, swapped=True)
            lost, listed = before - c.accuracy(), len(c.fleet.status().disputes)
            with c.fleet.task():
                c.teach(0, c.others[0], 50)
            return {
                "before": before,
                "lost": lost,
                "listed": listed,
                "classes": len(c.fleet[0].head.names),
            }

    for count in 20, 150:
        row(f"the only device swaps {count} images a class, after 150", lambda s: run(s, count))  # noqa: B023


def repair(lab, out):
    def run(seed, more):
        figures = {}
        for is_bad in False, True:
            with case(lab, 3, seed, defence=False) as c:
                with c.fleet.task():
                    c.teach_all([1, 2], 50)
                later = [c.rows(label, more) for label in c.classes]
                with c.fleet.task():
                    c.teach_all([0] if is_bad else [], 200, swapped=True)
                with c.fleet.task():
                    for label, rows in zip(c.classes, later, strict=True) if more else ():
                        c.fleet[1].learn_features(c.data.train[c.space][rows], c.data.names[label])
                figures["harmed" if is_bad else "never had it"] = c.accuracy()
                for name, action in {
                    "dropped": c.fleet.operator.drop,
                    "accepted": c.fleet.operator.accept,
                }.items():
                    if is_bad:
                        action("device-0")
                        c.fleet.sync()
                        figures[name] = c.accuracy()
        return figures | {"lost": figures["never had it"] - figures["dropped"]}

    row("drop and accept, at once", lambda seed: run(seed, 0))
    row("drop and accept, after one more good task", lambda seed: run(seed, 50))


if __name__ == "__main__":
    logging.getLogger("fcil_aggregator").setLevel(logging.ERROR)
    main(__doc__, shown, swaps, typo, honest, harmful, repair)
