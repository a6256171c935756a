"""FCLPF's experiment from its beginning: a federated first task, and then each method."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from fcil_backbone.cost import TrainingCost, training_cost
from fcil_backbone.federated import FleetNetwork
from fcil_backbone.freezing import freeze
from fcil_backbone.hardware import Hardware, mix_seeds
from fcil_backbone.presets import FEDPROX_MU
from fcil_backbone.runs import Report, describe, locked_run_folder, plan, require_same, write_json
from fcil_backbone.scoring import score
from fcil_backbone.settings import Federation, Recipe, Study
from fcil_datasets.splits import Dataset
from fcil_fleet.simulation.experiment import Experiment
from fcil_fleet.simulation.run import simulate
from fcil_fleet.simulation.scoring import accuracy_figures
from fcil_fleet.training.rounds import train_task
from fcil_learning.evaluation.metrics import TaskScore, summary
from fcil_learning.evaluation.scenario import Scenario, dirichlet_split
from fcil_proto.errors import InputError, StateError
from fcil_proto.files import write_atomically

_AFTERWARDS = {"scenario", "later_classes", "later_rounds", "later_batch", "head_rounds"}
_AFTERWARDS |= {"features", "int8"}
"""The settings that do not shape the first task's network."""


def _checkpoint_name(recipe: Recipe, task: int) -> str:
    return f"{_averaging(recipe)}-task-{task}.safetensors"


def _averaging(recipe: Recipe) -> str:
    return "fedprox" if recipe.proximal else "fedavg"


def _read_results(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_bytes())
        return {name: stored[name] for name in ("first_task_accuracy", "methods")}
    except (ValueError, LookupError, TypeError):
        raise StateError(f"{path} is damaged. Remove it: the trained networks are kept.") from None


@dataclass(kw_only=True)
class FederatedRun:
    """A run of the experiment.

    It saves to `folder` after every whole-network round and every method, and goes on from there.

    `weights` names a published ResNet-18 to fine-tune. `int8` is for the export.
    """

    data: Dataset
    study: Study
    federation: Federation
    recipe: Recipe
    hardware: Hardware
    folder: Path
    weights: str | None = None
    int8: bool = False

    def __post_init__(self) -> None:
        self.data, self.tasks = plan(self.data, self.study)
        # The split that `simulate` draws too, so every method finds an image on the same device.
        images = self.data.train.only([name for task in self.tasks for name in task])
        devices, rng = self.federation.devices, np.random.default_rng(self.study.seed)
        owned = dirichlet_split(images.labels, devices, self.federation.alpha, rng)
        self.shares = [images.take(indices) for indices in owned]

    def first_task_cost(self) -> TrainingCost:
        images = len(self.data.train.only(self.tasks[0]))
        return training_cost(self.recipe, self.federation, len(self.tasks[0]), images)

    def train(
        self, methods: Sequence[str], report: Report, first_task_from: Path | None = None
    ) -> dict[str, Any]:
        """Run `methods`, and return the content of results.json.

        That file keeps the methods of earlier calls too.

        `first_task_from` is a run whose first task this one would repeat.
        """
        path = self.folder / "results.json"
        with locked_run_folder(self.folder, self._description()):
            if first_task_from is not None:
                self._copy_first_task(first_task_from)
            results = _read_results(path) if path.exists() else self._first_task(report)
            write_json(path, results)
            for method in methods:
                if method not in results["methods"]:
                    results["methods"][method] = self._method(method, report)
                    write_json(path, results)
            return results

    def _description(self) -> dict[str, Any]:
        settings = self.study.values() | self.federation.values() | self.recipe.values()
        export = {"weights": self.weights, "int8": self.int8}
        return settings | export | describe(self.data, self.tasks)

    def _copy_first_task(self, other: Path) -> None:
        ours = {name: x for name, x in self._description().items() if name not in _AFTERWARDS}
        require_same(other, ours, "Its first task would differ: leave out --first-task-from.")
        name = _checkpoint_name(self.recipe, 0)
        if not (other / name).exists():
            raise InputError(f"The run in {other} has not finished a round. Resume it.")
        if not (self.folder / name).exists():
            write_atomically(self.folder / name, (other / name).read_bytes())

    def _first_task(self, report: Report) -> dict[str, Any]:
        trained = self._learn(0, self._start(self.recipe), report)
        freeze(
            trained.network,
            self.recipe.size,
            self.folder / "extractor.onnx",
            origin="federated",
            features=self.recipe.features,
            calibration=self.data.train.only(self.tasks[0]).images if self.int8 else None,
        )
        return {"first_task_accuracy": self._score(0, trained).accuracy, "methods": {}}

    def _method(self, method: str, report: Report) -> dict[str, Any]:
        if method == "network-fedavg":
            return self._whole_network(0.0, report)
        if method == "network-fedprox":
            return self._whole_network(self.recipe.proximal or FEDPROX_MU, report)
        return self._head(method, report)

    def _head(self, method: str, report: Report) -> dict[str, Any]:
        """Learn every task, the first included, by a method that trains only a head."""
        rounds = self.federation.head_rounds
        experiment = Experiment(
            dataset=self.data,
            scenario=Scenario.parse(self.study.scenario),
            extractor=self.folder / "extractor.onnx",
            method=method,
            devices=self.federation.devices,
            alpha=self.federation.alpha,
            seed=self.study.seed,
            order_seed=self.study.order_seed,
            settings={"rounds": rounds} if rounds else {},
        )
        result = simulate(experiment, report=report, references={})
        scores = [TaskScore(task.classes, task.accuracy, task.by_task) for task in result.tasks]
        # msgspec writes an accuracy over no test image, which is NaN, as null.
        figures = msgspec.json.encode(summary(scores) | accuracy_figures(scores))
        return dict(json.loads(figures))

    def _whole_network(self, proximal: float, report: Report) -> dict[str, Any]:
        """Run a baseline of FCLPF's tables: the same rounds again, on each task's images alone."""
        first = self.recipe.changed(proximal=proximal)
        later = first.changed(batch=self.federation.later_batch)
        trained = self._learn(0, self._start(first), report)
        scores = [self._score(0, trained)]
        for task, classes in enumerate(self.tasks[1:], 1):
            grown = trained.with_more_classes(classes, later, mix_seeds(self.study.seed, task))
            trained = self._learn(task, grown, report)
            scores.append(self._score(task, trained))
        return summary(scores)

    def _start(self, recipe: Recipe) -> FleetNetwork:
        return FleetNetwork.start(recipe, self.tasks[0], self.study.seed, self.weights)

    def _learn(self, task: int, start: FleetNetwork, report: Report) -> FleetNetwork:
        federation = self.federation
        name = _averaging(start.recipe)
        rounds = federation.later_rounds if task else federation.rounds
        return train_task(
            start,
            [share.only(self.tasks[task]) for share in self.shares],
            self.hardware,
            self.folder / _checkpoint_name(start.recipe, task),
            rounds=rounds,
            fraction=federation.fraction,
            seed=mix_seeds(self.study.seed, task) % 2**31,
            progress=lambda done: report(f"network-{name}, task {task}", done, rounds),
        )

    def _score(self, task: int, trained: FleetNetwork) -> TaskScore:
        seen = self.tasks[: task + 1]
        return score(trained.network, self.data.test, seen, self.recipe.size, self.hardware)
