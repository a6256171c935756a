"""The default method away from the papers' scenarios, for docs/benchmarks/accuracy.md.

python benchmarks/situations.py SECTION --data CIFAR_FOLDER --extractors FOLDER [--validation]
"""

import contextlib
from statistics import fmean
from unittest import mock

import numpy as np
from accuracy import SEEDS, main
from msgspec.structs import replace
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from fcil_edge import LearnError
from fcil_edge.sync import entry_messages
from fcil_edge.sync.rounds import RoundAnswerer
from fcil_fleet import Fleet
from fcil_fleet.simulation import scoring
from fcil_proto.arrays import Array
from fcil_proto.head import transform


class Features:
    """CIFAR-100's features, with each class's training rows in a seeded shuffle."""

    def __init__(self, lab, seed):
        self.file, material = lab.extractor("wide128"), lab.material()
        ((self.train,), (self.test,)) = material.train.values(), material.test.values()
        self.names, self.labels, self.truth = (
            material.names,
            material.train_labels,
            material.test_labels,
        )
        self.rng = np.random.default_rng(seed)
        self.rows = [self.rng.permutation(np.flatnonzero(self.labels == n)) for n in range(100)]

    def learn(self, device, rows):
        with contextlib.suppress(LearnError):  # A few images are in two classes.
            device.learn_features(self.train[rows], [self.names[n] for n in self.labels[rows]])

    def head(self, devices, tasks):
        """`tasks` are lists of rows, which are dealt out to the devices."""
        with Fleet(devices, extractor=self.file, timeout=600) as fleet:
            for rows in tasks:
                with fleet.task():
                    for number, device in enumerate(fleet.devices):
                        self.learn(device, np.concatenate([own[number::devices] for own in rows]))
            return fleet[0].head

    def accuracy(self, head, classes):
        """Every class has as many test images, so this is the balanced accuracy too."""
        chosen = np.isin(self.truth, classes)
        guesses = scoring.guess(head, self.test[chosen], self.names).classes
        return 100 * float(np.mean(guesses == self.truth[chosen]))

    def central(self, rows, classes):
        """Logistic regression on all features in one place, tuned on other training images."""
        others = np.concatenate([self.rows[n][-50:] for n in classes])
        chosen = np.isin(self.truth, classes)
        x, tuning, test = (
            transform(f, "sqrt-l2")
            for f in (self.train[rows], self.train[others], self.test[chosen])
        )
        scale = StandardScaler().fit(x).transform
        models = [
            LogisticRegression(C=c, max_iter=200).fit(scale(x), self.labels[rows])
            for c in (0.003, 0.03, 0.3)
        ]
        best = max(models, key=lambda model: model.score(scale(tuning), self.labels[others]))
        return 100 * best.score(scale(test), self.truth[chosen])


def small(lab, out):
    for count, images, devices in (
        (6, 400, 1),
        (6, 400, 2),
        (6, 15, 1),
        (20, 15, 1),
        (100, 15, 1),
        (100, 15, 2),
        (20, 5, 1),
    ):
        ours, theirs = [], []
        for seed in SEEDS:
            data = Features(lab, seed)
            classes = data.rng.choice(100, count, replace=False)
            rows = [data.rows[n][:images] for n in classes]
            ours.append(data.accuracy(data.head(devices, [rows]), classes))
            theirs.append(data.central(np.concatenate(rows), classes))
        print(
            f"| {count} x {images}, {devices} devices | {fmean(ours):.2f} | {fmean(theirs):.2f} |",
            flush=True,
        )


def arrival(lab, out):
    """30 classes on 3 devices, learned over several tasks and at once."""
    figures = {}
    for seed in SEEDS:
        data = Features(lab, seed)
        classes = data.rng.choice(100, 30, replace=False)
        even = [data.rows[n][:150] for n in classes]
        uneven = [data.rows[n][: 300 if place % 2 else 15] for place, n in enumerate(classes)]
        cases = {
            "any order": [
                even[a:b] for a, b in ((0, 1), (1, 3), (3, 12), (12, 13), (13, 28), (28, 30))
            ],
            "unbalanced 20 to 1": [uneven[start : start + 5] for start in range(0, 30, 5)],
            "returning": [
                [own[a:b] for own in even[c:d]]
                for a, b in ((0, 15), (15, 150))
                for c, d in ((0, 10), (10, 20), (20, 30))
            ],
        }
        for name, tasks in cases.items():
            at_once = [[own for task in tasks for own in task]]
            pair = [data.accuracy(data.head(3, each), classes) for each in (tasks, at_once)]
            figures.setdefault(name, []).append(pair)
    for name, pairs in figures.items():
        print("| {} | {:.1f} | {:.1f} |".format(name, *np.mean(pairs, axis=0)), flush=True)


def poisoning(lab, out):
    """5 of 50 devices lie, in their group means and in their updates."""
    rng = np.random.default_rng(0)
    attacks = {
        "huge values": lambda x: 1e4 * x,
        "random values": lambda x: rng.normal(size=x.shape) * np.sqrt(np.mean(x**2)),
        "flipped signs": lambda x: -x,
        "counts of 100,000": None,
    }
    groups_message, train_head, liars = (
        entry_messages._groups,
        RoundAnswerer._train_head,
        list("01234"),
    )
    lab.row("honest")
    for name, attack in attacks.items():

        def lying_groups(store, *arguments, attack=attack):
            honest = groups_message(store, *arguments)
            if store.folder.name not in liars:
                return honest
            if attack is None:
                return replace(honest, views=(100_000,) * len(honest.views), images=())
            means = attack(honest.means.values())
            # Anything longer is refused outright, so this is the worst that gets in.
            means /= np.maximum(np.linalg.norm(means, axis=1, keepdims=True), 1)
            return replace(honest, means=Array.of(means, 8))

        def lying_train(rounds, *arguments, attack=attack or attacks["huge values"]):
            arrays = train_head(rounds, *arguments)
            if rounds._store.folder.name not in liars:
                return arrays
            return {key: Array.of(attack(array.values())) for key, array in arrays.items()}

        with (
            mock.patch.object(entry_messages, "_groups", lying_groups),
            mock.patch.object(RoundAnswerer, "_train_head", lying_train),
        ):
            lab.row(name)


if __name__ == "__main__":
    main(__doc__, small, arrival, poisoning)
