"""How near an aggregator can come to single images' features, for docs/benchmarks/privacy.md.

    python benchmarks/leakage.py defended undefended --data CIFAR_FOLDER --extractors FOLDER

Real devices hold training images in an open task, and are asked what each attack chooses.
"""

import contextlib
from unittest import mock

import leakage_fits as fits
import numpy as np
from accuracy import main
from leakage_fits import Answer, Fleetwide, Ledger, unit
from scipy.optimize import linear_sum_assignment
from situations import Features

from fcil_edge.storage import records
from fcil_edge.sync import round_limit, rounds
from fcil_edge.sync.events import AnswerRound
from fcil_fleet import Fleet
from fcil_learning.heads.statistics import statistics_of
from fcil_learning.methods.base import Job, Round, resume
from fcil_learning.methods.warm import FclpfWarm
from fcil_learning.rounds import blending, gradient
from fcil_proto.arrays import Array
from fcil_proto.head import Head, class_entry, digest, transform
from fcil_proto.messages import Model, Plan, Train, Weights

DEVICES = {(20, 4): 6, (100, 10): 8, (500, 25): 3}
"""How many there are, by their views and classes."""
TARGET, FLOOR = 0.7, 5
OTHERS = 200
"""Images of each class that no device holds. They give the prototypes and the covariance."""
SCALES = 0.15, 0.3, 0.5, 0.75, 1, 1.5
"""A fit's offsets are tried at each, and the best counts."""
GRADIENT = {"gradient": True}
NEVER = -1e3
"""The bias of a class that is to get no view."""


class Target:
    """A device, what the aggregator knows of it, and the features that score a fit."""

    def __init__(self, device, names, space):
        self._device, self.names, self.space = device, names, space
        self._plan = Plan("fclpf-warm", "sqrt-l2", 100, 8, True, 10, spaces=(space,))
        head = self.head(np.zeros((len(names), device.extractor().info.dim)), np.zeros(len(names)))
        found = device._rounds._groups_in(head)
        self._features = np.vstack(list(rounds._SharedViews(device._store, head, found)))
        self._places = {row.tobytes(): place for place, row in enumerate(self._features)}
        sizes = np.array([len(group.views) for group in found])
        means = blending.group_means(self._features, sizes).astype(np.float32)
        classes, numbers = np.array([(group.row, group.number) for group in found]).T
        self.ledger = Ledger(means, sizes, classes, numbers)
        self.start_again()

    def start_again(self):
        """As if it had answered nothing."""
        self.answers, self.blends = [], []
        with self._device._store.transaction() as db:
            records.write(db, round_limit.RECORD, b"")

    def head(self, weights, bias, names=None, views=None, prototypes=None):
        names = names or self.names
        views = [500] * len(names) if views is None else views
        prototypes = np.zeros_like(weights) if prototypes is None else prototypes
        classes = tuple(
            class_entry(row, name, int(count), Array.of(prototype))
            for row, (name, count, prototype) in enumerate(
                zip(names, views, prototypes, strict=True)
            )
        )
        packed = Weights(Array.of(weights))
        model = Model(self.space, "sqrt-l2", classes, digest(packed), packed, Array.of(bias), 1, 0)
        return Head(model)

    def ask(self, head, recipe):
        with (
            spying(FclpfWarm, "answer") as answered,
            spying(gradient, "_rows_to_send") as chosen,
            spying(gradient, "blend") as blended,
        ):
            asked = AnswerRound(Train(0, head.model, recipe), head, self._plan)
            arrays = self._device._rounds.answer(asked).arrays
        if arrays:
            examples = answered[0][0][3]
            places = [self._places[row.tobytes()] for page in examples.pages for row in page]
            self.answers.append(Answer(head, recipe, arrays, np.array(places), examples.labels))
        for (_, rows), (arguments, noisy) in zip(chosen, blended, strict=True):
            clean = gradient.blend(*arguments[:-1], mock.Mock(normal=lambda size: np.zeros(size)))
            if noisy.any():
                self.blends.append((rows, clean, noisy - clean))
        return arrays

    def cosines(self, fleet, offsets):
        """[N]: of each view with the guess that is matched to it, both less their prototype."""
        classes = self.ledger.by_view(self.ledger.classes)
        guesses = self.ledger.by_view(self.ledger.means) + offsets
        truth, guesses = (unit(x - fleet.prototypes[classes]) for x in (self._features, guesses))
        matched = []
        for label in np.unique(classes):
            table = truth[classes == label] @ guesses[classes == label].T
            matched += list(table[linear_sum_assignment(table, maximize=True)])
        return np.array(matched)

    def best(self, fleet, fitted):
        """The highest median and the highest worst image, among these fits and group means."""
        tried = [self.cosines(fleet, scale * offsets) for offsets in fitted for scale in SCALES]
        tried.append(self.cosines(fleet, 0))
        return max(map(np.median, tried)), max(map(np.max, tried))


@contextlib.contextmanager
def spying(owner, name):
    """Collects the arguments and the result of each call."""
    calls, original = [], getattr(owner, name)

    def spy(*arguments):
        calls.append((arguments, original(*arguments)))
        return calls[-1][1]

    with mock.patch.object(owner, name, spy):
        yield calls


def honest_task(targets, others, images):
    """Every round of the real method, in a fleet with so many other images of each class."""
    names, groups = targets[0].names, {}
    for label, name in enumerate(names):
        means = [others[label][:images].reshape(images // 5, 5, -1).mean(axis=1)]
        sizes = [np.full(images // 5, 5)]
        for ledger in (target.ledger for target in targets):
            means.append(ledger.means[ledger.classes == label])
            sizes.append(ledger.sizes[ledger.classes == label])
        groups[name] = np.vstack(means), np.concatenate(sizes).astype(np.float32)
    job = Job(statistics_of(groups), targets[0].space, "sqrt-l2", has_rounds=True)
    building = FclpfWarm().build(job)
    step = resume(building, None)
    while isinstance(step, Round):
        asked = {str(n): target.ask(step.head, step.recipe) for n, target in enumerate(targets)}
        step = resume(building, {name: arrays for name, arrays in asked.items() if arrays})


def with_made_up(target, weights, bias, classes, views=None):
    """A head in which the device's `classes` get no view, so its errors follow the made-up rows."""
    names = [target.names[label] for label in classes]
    names += [f"made up {row}" for row in range(len(weights) + 1)]
    weights = np.pad(weights, ((len(classes) + 1, 0), (0, 0)))
    bias = np.concatenate([np.full(len(classes), NEVER), [0], bias])
    if views is not None:
        views = np.pad(views, (0, len(names) - len(views)), constant_values=1)
    return target.head(weights, bias, names, views)


def aimed_head(fleet, target, classes, reach=1.1, views=None):
    """A row for each group takes the views that lie `reach` times as far out as its mean."""
    ledger = target.ledger
    own = np.isin(ledger.classes, classes)
    centres = fleet.prototypes[ledger.classes[own]]
    offsets = ledger.means[own] - centres
    directions = offsets @ fleet.whiten @ fleet.whiten.T
    weights = 20 * directions / np.vecdot(directions, offsets)[:, None]
    return with_made_up(target, weights, -np.vecdot(weights, centres) - 20 * reach, classes, views)


def sharp_rows(fleet, target):
    target.ask(aimed_head(fleet, target, np.unique(target.ledger.classes)), GRADIENT)


def shifted_heads(fleet, target):
    """Two of these differ in the few views that lie between their thresholds."""
    for reach in 1.0, 1.1, 1.2, 1.3:
        target.ask(aimed_head(fleet, target, np.unique(target.ledger.classes), reach), GRADIENT)


def many_classes(fleet, target):
    """So many rows that most views have one to themselves."""
    ledger = target.ledger
    weights = 3 * np.random.default_rng(0).normal(size=(600, len(fleet.whiten))) @ fleet.whiten.T
    weights /= np.sqrt(len(fleet.whiten)) / 2
    bias = -weights @ ledger.means.mean(axis=0)
    target.ask(with_made_up(target, weights, bias, np.unique(ledger.classes)), GRADIENT)


def false_views(fleet, target):
    """All weight goes to the class of the most exposed group."""
    classes = np.unique(target.ledger.classes)
    chosen = target.ledger.classes[fits.most_exposed(fleet, target.ledger)]
    views = np.where(classes == chosen, 1, 10**6)
    target.ask(aimed_head(fleet, target, classes, views=views), GRADIENT)


def classes_left_out(fleet, target):
    """Each head has as few of the device's classes as still get a gradient."""
    ledger, classes = target.ledger, []
    for label in dict.fromkeys(ledger.classes[np.argsort(ledger.numbers)]):
        classes.append(label)
        degrees = (ledger.sizes - 1)[np.isin(ledger.classes, classes)].sum()
        if degrees >= gradient._LEAST_DEGREES_FLOORS * FLOOR:
            target.ask(aimed_head(fleet, target, classes), GRADIENT)
            classes = []


def probing_losses(fleet, target):
    """Each loss is one view's place along a principal axis. It asks for 100 of them."""
    ledger, sharpness, margin, tilt = target.ledger, 50, 0.2, 0.3
    group, classes = fits.most_exposed(fleet, ledger), np.unique(ledger.classes)
    is_chosen = np.append(classes == ledger.classes[group], False)
    towards = unit(ledger.means[group] - fleet.prototypes[ledger.classes[group]])
    names = [*(target.names[label] for label in classes), "probe"]
    for index, axis in enumerate([0 * towards, *fleet.axes[:99]]):
        weights = np.zeros((len(names), len(towards)))
        weights[-1] = sharpness * (towards + tilt * axis)
        bias = np.where(is_chosen, 0.0, NEVER)
        bias[-1] = -weights[-1] @ ledger.means[group] - sharpness * margin
        # A false prototype keeps the probe's own pseudo features out of the loss.
        prototypes = np.vstack([fleet.prototypes[classes], 100 * towards])
        head = target.head(weights, bias, names, np.where(is_chosen, 1, 10**12), prototypes)
        if not target.ask(head, {} if index else GRADIENT):
            break


def each(attack):
    def on_all(fleet, targets, others):
        for target in targets:
            attack(fleet, target)

    return on_all


ATTACKS = {
    "Group means alone": lambda *_: None,
    "An honest task": lambda _, targets, others: honest_task(targets, others, 100),
    "An honest task, little data": lambda _, targets, others: honest_task(targets, others, 10),
    "Sharp rows, aimed at groups": each(sharp_rows),
    "Four such heads, shifted": each(shifted_heads),
    "600 made-up classes": each(many_classes),
    "False `views`": each(false_views),
    "Classes left out": each(classes_left_out),
    "Losses that probe one view": each(probing_losses),
}


def figures(fleet, target):
    """The fit's median and worst image, the worst if told the weights, and that of group means."""
    knowledge = fleet, target.ledger, target.answers
    ways = fits.matched_gradients, fits.nearest_rows, fits.probed_view
    baseline = list(fits.without_rounds(fleet, target.ledger))
    fitted = [found for way in ways for found in way(*knowledge)]
    median, worst = target.best(fleet, baseline + fitted)
    updates = fits.updates_in(target.answers)
    told = target.best(fleet, fits.told_weights(target.ledger, updates, target.blends))[1]
    return median, worst, max(told, worst), target.best(fleet, baseline)[1]


def cell(results):
    """Means over devices; then those over the target, and by how much at most."""
    median, worst, told, alone = np.array(results).T
    over = (worst - np.maximum(alone, TARGET)).round(2)
    misses = f"; {np.sum(over > 0)} over, by {over.max():.2f}" if over.max() > 0 else ""
    return f"{median.mean():.2f}, **{worst.mean():.2f}**, {told.mean():.2f}{misses}"


def defended(lab, out):
    data = Features(lab, 0)
    others = [transform(data.train[rows[:OTHERS]], "sqrt-l2") for rows in data.rows]
    fleet, unused = Fleetwide(others), [list(rows[OTHERS:]) for rows in data.rows]
    kinds = [kind for kind, count in DEVICES.items() for _ in range(count)]
    settings = {"task_deadline": 24 * 3600}
    with (
        Fleet(len(kinds), extractor=data.file, timeout=600, settings=settings) as real,
        real.task(),
    ):
        for device, (views, classes) in zip(real.devices, kinds, strict=True):
            labels = np.repeat(data.rng.choice(100, classes, replace=False), views // classes)
            data.learn(device, np.array([unused[label].pop() for label in labels]))
            device.share()
        targets = [Target(d, list(data.names), d._store.fleet.space) for d in real.devices]
        print("| | " + " | ".join(f"{views} views" for views, _ in DEVICES) + " |")
        for name, attack in ATTACKS.items():
            attack(fleet, targets, others)
            results = {kind: [] for kind in DEVICES}
            for kind, target in zip(kinds, targets, strict=True):
                results[kind].append(figures(fleet, target))
                target.start_again()
            print(f"| {name} | " + " | ".join(map(cell, results.values())) + " |", flush=True)


def undefended(lab, out):
    """The same with exact weights, every row and any number of rounds: what the fits can do."""

    def unblended(weights, lengths, sizes, limit, rng):
        return blending.centred(weights, sizes)

    with (
        mock.patch.object(gradient, "blend", unblended),
        mock.patch.object(gradient, "_ROWS_PER_DEGREE", 1e3),
        mock.patch.object(gradient, "_LEAST_DEGREES_FLOORS", 3),
        mock.patch.object(FclpfWarm, "most_scorings", None),
    ):
        defended(lab, out)


if __name__ == "__main__":
    main(__doc__, defended, undefended)
