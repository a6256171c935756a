"""How often the model of outliers is right, over many draws, for docs/benchmarks/harm.md.

    python benchmarks/outliers.py cifar --data CIFAR_FOLDER --extractors FOLDER [--validation]
    python benchmarks/outliers.py real --data REAL_FOLDER --extractors FOLDER [--validation]

It calls the model on groups of five views, with no fleet. real_data.py describes REAL_FOLDER.
"""

import argparse
from collections import defaultdict
from itertools import permutations
from pathlib import Path

import numpy as np
from accuracy import Lab
from real_data import EXTRACTORS, RealData

from fcil_learning.outliers.class_model import ClassGroups, fit
from fcil_learning.outliers.verdicts import judge
from fcil_proto.head import transform

DRAWS, FLOOR, NEIGHBOURS = 40, 5, 20
CAMERAS = "amazon", "webcam", "dslr", "Caltech"


class Ledger:
    """Groups by class, with a note of the batches whose labels are wrong."""

    def __init__(self):
        self.groups, self.wrong, self.right = defaultdict(list), set(), set()

    def teach(self, device, name, views, task=0, *, is_wrong=False):
        if len(views) >= FLOOR:
            for part in np.array_split(views, len(views) // FLOOR):
                self.groups[name].append((part.mean(axis=0), len(part), str(device), task))
            (self.wrong if is_wrong else self.right).add((name, str(device), task))

    def findings(self):
        """The batches that are set aside, and the number of merges that are suggested."""
        names, models = dict(enumerate(self.groups)), {}
        for key, name in names.items():
            means, views, devices, tasks = zip(*self.groups[name], strict=True)
            table = ClassGroups(np.array(means), np.array(views, "f4"), devices, np.array(tasks))
            models[key] = fit(table)
        found = judge(models, {key: str(name) for key, name in names.items()})
        return {(names[key], *rest) for key, *rest in found.set_aside}, len(found.merges)


def row(label, ledgers):
    caught = wrong = blamed = right = merges = 0
    for ledger in ledgers:
        aside, suggested = ledger.findings()
        caught, wrong = caught + len(aside & ledger.wrong), wrong + len(ledger.wrong)
        blamed, right = blamed + len(aside & ledger.right), right + len(ledger.right)
        merges += suggested
    print(f"| {label} | wrong {caught} of {wrong} | honest {blamed} of {right} | {merges} merges |")


class Draw(Ledger):
    """Six classes out of 20 that are alike. No image is used twice."""

    def __init__(self, by_class, nearest, seed):
        super().__init__()
        self.rng, self._by_class, self._unused = np.random.default_rng(seed), by_class, {}
        self.nearest = nearest
        self.classes = self.rng.permutation(self.rng.choice(nearest)[:NEIGHBOURS])[:6].tolist()
        self.others = [n for n in self.rng.permutation(len(by_class)) if n not in self.classes]

    def views(self, label, count):
        rows = self._unused.get(label, self.rng.permutation(len(self._by_class[label])))
        self._unused[label] = rows[count:]
        return self._by_class[label][rows[:count]]

    def teach_all(self, devices, count, task=0, *, swapped=False):
        for device in devices:
            for place, label in enumerate(self.classes):
                name = self.classes[place ^ swapped]
                self.teach(device, name, self.views(label, count), task, is_wrong=swapped)
        return self


def cifar(arguments):
    lab = Lab(arguments.data, arguments.extractors)
    material = lab.material()
    (features,) = material.train.values()
    by_class = [transform(features[material.train_labels == n], "sqrt-l2") for n in range(100)]
    centres = np.array([views.mean(axis=0) for views in by_class])
    nearest = np.argsort(np.linalg.norm(centres[:, None] - centres, axis=2), axis=1)
    seeds = range(DRAWS, 2 * DRAWS) if arguments.validation else range(DRAWS)

    def rows(label, teach):
        row(label, (teach(Draw(by_class, nearest, seed)) for seed in seeds))

    def small_tasks(draw, devices):
        for task in range(16):
            draw.teach_all(range(devices), 5, task)
        return draw

    def catch_all(draw, rank):
        draw.teach_all(range(5), 40)
        things = [*[draw.others[0]] * 3, draw.others[1]]
        like = [n for n in nearest[draw.classes[0]] if n not in draw.classes[1:] + things][rank]
        for device, thing in enumerate([*things, like]):
            draw.teach(device, "none", draw.views(thing, 40))
        return draw

    def typo(draw, count):
        views = draw.views(draw.classes[0], count)
        draw.teach_all([1, 2, 3], count).teach(0, f"{draw.classes[0]}e", views, is_wrong=True)
        return draw

    for count in 15, 60:
        rows(f"a mistyped name, {count} images a class", lambda d, n=count: typo(d, n))
    for count in 5, 15, 40:
        rows(
            f"one in four swaps, {count} images a class",
            lambda d, n=count: d.teach_all([1, 2, 3], n).teach_all([0], n, swapped=True),
        )
    rows(
        "one in three swaps 15 images a class, after 30",
        lambda d: d.teach_all(range(3), 30).teach_all([0], 15, 1, swapped=True),
    )
    rows(
        "two in five swap, 40 images a class",
        lambda d: d.teach_all([2, 3, 4], 40).teach_all([0, 1], 40, swapped=True),
    )
    rows(
        "the only device swaps 20 images a class, after 150",
        lambda d: d.teach_all([0], 150).teach_all([0], 20, 1, swapped=True),
    )
    for devices in 1, 5:
        rows(f"{devices} honest, in 16 tasks of 5 images", lambda d, n=devices: small_tasks(d, n))
    rows("a catch-all class, at one site like a real class", lambda d: catch_all(d, 1))
    rows("a catch-all class, at one site a real class itself", lambda d: catch_all(d, 0))


def real(arguments):
    def sites(sets, order, *, in_turn, swapper=None, device=None):
        ledger = Ledger()
        for task, site in enumerate(order):
            names, is_wrong = list(sets[site]), site == swapper
            for place, name in enumerate(names):
                views = transform(
                    sets[site][names[min(place ^ is_wrong, len(names) - 1)]], "sqrt-l2"
                )
                ledger.teach(device or site, name, views, task * in_turn, is_wrong=is_wrong)
        return ledger

    for extractor in EXTRACTORS:
        data = RealData(
            arguments.data, arguments.extractors, extractor, is_tuning=arguments.validation
        )
        office = {camera: data.office(camera) for camera in CAMERAS}
        for count in 2, 3, 4:
            orders = permutations(CAMERAS, count)
            row(f"{extractor}: {count} offices", (sites(office, o, in_turn=True) for o in orders))
        row(
            f"{extractor}: one office in four swaps",
            (sites(office, CAMERAS, in_turn=False, swapper=camera) for camera in CAMERAS),
        )
        # Each device has a run of a product's photos, in the order in which they were taken.
        both = data.groceries("train"), data.groceries("test")
        row(
            f"{extractor}: groceries on one device, swapped in its second task",
            [sites(both, range(2), in_turn=True, swapper=1, device="shop")],
        )
        photos = {name: np.vstack([part[name] for part in both]) for name in both[0]}
        for count in 2, 4, 8:
            shops = [
                {name: np.array_split(own, count)[shop] for name, own in photos.items()}
                for shop in range(count)
            ]
            ledgers = (sites(shops, range(count), in_turn=in_turn) for in_turn in (False, True))
            row(f"{extractor}: groceries on {count} devices", ledgers)
            alone = sites(shops, range(count), in_turn=True, device="shop")
            row(f"{extractor}: groceries on one device, in {count} tasks", [alone])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=["cifar", "real"])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--extractors", type=Path, required=True)
    parser.add_argument("--validation", action="store_true", help="for tuning: other draws")
    given = parser.parse_args()
    {"cifar": cifar, "real": real}[given.section](given)
