"""FCS: training an extractor in one place, task after task, without old images."""

import io
import math
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Generator, Tensor, nn

from fcil_backbone import losses
from fcil_backbone.augment import shrunk
from fcil_backbone.hardware import Hardware, mix_seeds
from fcil_backbone.network import Network, calibration_network
from fcil_backbone.presets import QUICK_DESCENT
from fcil_backbone.prototypes import GroupMeans
from fcil_backbone.runs import Report, describe, locked_run_folder, plan, require_same
from fcil_backbone.schedules import image_size, stepped, trapezoid
from fcil_backbone.scoring import score
from fcil_backbone.settings import MIN_GROUP, FcsTraining, Study, Training
from fcil_backbone.steps import Descent, forward, shuffled_batches
from fcil_datasets.splits import Dataset
from fcil_learning.evaluation.metrics import TaskScore
from fcil_proto.errors import InputError, StateError
from fcil_proto.files import write_atomically

_FORMAT = 1
_CHECKPOINT, _FIRST_TASK = "checkpoint.pt", "first-task.pt"
# The rate falls tenfold at these fractions of a task's epochs.
_RATE_DROPS, _SGD_RATE_DROPS = (0.45, 0.9), (0.5, 0.75, 0.9375)


@dataclass(frozen=True)
class TaskResult:
    """Where FCS stands after a task. `scores` has an entry for each task so far."""

    network: Network
    group_means: GroupMeans
    scores: list[TaskScore]


class TaskTrainer(nn.Module):
    """The network and calibration network that learn one task, and the loss that they share."""

    def __init__(
        self,
        settings: FcsTraining,
        hardware: Hardware,
        before: TaskResult | None,
        new: int,
        seed: int,
    ) -> None:
        super().__init__()
        self.settings, self.hardware, self.before = settings, hardware, before
        known = len(before.group_means.variances) if before else 0
        self.network = Network(settings, known + new, new)
        self.network.initialise(seed)
        self.network.move_to(hardware.processor)
        self.calibration: nn.Module = nn.Identity()
        if before:
            self.network.copy_weights_from(before.network)
            before.network.eval()
            self.prototypes = before.group_means.prototypes()
            if settings.calibration:
                shape = self.network.head.in_features, settings.calibration_hidden
                self.calibration = calibration_network(*shape, seed).to(hardware.processor)

    def terms(self, pixels: Tensor, labels: Tensor, generator: Generator) -> losses.Terms:
        """Return the terms of FCS eq. 10 for uint8 images [N, 3, S, S] of classes [N]."""
        settings, network = self.settings, self.network
        if self.before is None:
            step = forward(network, pixels, labels, settings, self.hardware, generator)
            zero = step.features.new_zeros(())
            return losses.Terms(step.classification, zero, zero, zero, step.contrast)
        drawn = labels.new_empty(settings.batch).random_(network.old_classes, generator=generator)
        replayed = self.prototypes[drawn]
        if settings.prototype_noise:
            replayed = losses.augment_prototypes(
                replayed, self.before.group_means.variances, generator
            )
        replayed = self.calibration(replayed)
        negatives = replayed if settings.prototype_negatives else None
        step = forward(network, pixels, labels, settings, self.hardware, generator, negatives)
        with torch.no_grad(), self.hardware.autocast():
            old_features = self.before.network.extractor(step.images)
        rows = drawn * network.rows_per_class
        return losses.Terms(
            step.classification,
            losses.distillation(step.features, old_features),
            losses.prototype_loss(
                network.head, replayed, rows, network.class_rows, settings.temperature
            ),
            losses.transport_cost(self.calibration(old_features), step.features),
            step.contrast,
        )


class FcsRun:
    """All tasks of a study. It saves to `folder` after every epoch, and goes on from there."""

    def __init__(
        self, data: Dataset, study: Study, settings: FcsTraining, hardware: Hardware, folder: Path
    ) -> None:
        self.data, self.tasks = plan(data, study)
        self.classes = [name for task in self.tasks for name in task]
        self.study, self.settings, self.hardware, self.folder = study, settings, hardware, folder
        members = self.data.train.members()
        for name in self.classes:
            if len(members[name]) < MIN_GROUP:
                raise InputError(
                    f"A class needs {MIN_GROUP} training images and {name!r} has "
                    f"{len(members[name])}. Add some, or remove the class."
                )

    def description(self) -> dict[str, Any]:
        return self.study.values() | self.settings.values() | describe(self.data, self.tasks)

    def train(self, report: Report, first_task_from: Path | None = None) -> TaskResult:
        """Learn what is left. `first_task_from` is a run whose first task this one would repeat."""
        with locked_run_folder(self.folder, self.description()):
            learned, unfinished = None, None
            if (self.folder / _CHECKPOINT).exists():
                learned, unfinished = self._load(self.folder / _CHECKPOINT)
            elif first_task_from is not None:
                learned = self._load_first_task(first_task_from)
            while learned is None or len(learned.scores) < len(self.tasks):
                learned, unfinished = self._learn_task(learned, unfinished, report), None
                if len(learned.scores) == 1:
                    self._save(_FIRST_TASK, learned)
                self._save(_CHECKPOINT, learned)
            return learned

    def _learn_task(
        self, before: TaskResult | None, unfinished: dict[str, Any] | None, report: Report
    ) -> TaskResult:
        scores = before.scores if before else []
        task, hardware = len(scores), self.hardware
        images = self.data.train.only(self.tasks[task])
        pixels, labels = hardware.load(images, self.classes, self.settings.size)
        seed = mix_seeds(self.study.seed, task)
        schedule, rate_share = self._schedule(task)
        trainer = TaskTrainer(schedule, hardware, before, len(self.tasks[task]), seed)
        descent = Descent(trainer.parameters(), trainer.network.head, schedule)
        optimizer = descent.optimizer
        if unfinished:
            trainer.load_state_dict(unfinished["trainer"])
            optimizer.load_state_dict(unfinished["optimizer"])
        steps = math.ceil(len(labels) / schedule.batch)
        for epoch in range(unfinished["epochs"] if unfinished else 0, schedule.epochs):
            size = image_size(schedule, epoch, schedule.epochs)
            rate = schedule.rate * rate_share(epoch, schedule.epochs)
            generator = hardware.generator(seed, epoch)
            for step, batch in enumerate(shuffled_batches(len(labels), schedule.batch, generator)):
                terms = trainer.terms(shrunk(pixels[batch], size), labels[batch], generator)
                descent.step(losses.total(terms, self.settings), rate)
                report(f"Task {task}", epoch * steps + step + 1, schedule.epochs * steps)
            if trainer.network.has_diverged():
                raise InputError(
                    f"Training diverged in task {task}. Start again at a lower --rate."
                )
            state = {"trainer": trainer.state_dict(), "optimizer": optimizer.state_dict()}
            self._save(_CHECKPOINT, before, state | {"epochs": epoch + 1})
        network = trainer.network
        group_means = GroupMeans.of(network.embed(pixels), labels)
        if before:
            group_means = before.group_means.calibrated_and_extended(
                trainer.calibration, group_means
            )
        seen = self.tasks[: task + 1]
        result = score(network, self.data.test, seen, self.settings.size, hardware)
        return TaskResult(network, group_means, [*scores, result])

    def _schedule(self, task: int) -> tuple[FcsTraining, Callable[[int, int], float]]:
        """Return how `task` is trained, and the share of its rate in one of some epochs."""
        if task > 0:  # Features are distilled and calibrated at the size that they are used at.
            return self.settings.changed(first_scale=1), partial(stepped, _RATE_DROPS)
        first = self.settings.changed(epochs=self.settings.first_epochs)
        if first.first_quick:
            return first.changed(**QUICK_DESCENT, contrast=0), trapezoid
        if first.first_sgd:
            sgd = first.changed(optimizer="sgd", rate=0.1, momentum=0.9, weight_decay=5e-4)
            return sgd, partial(stepped, _SGD_RATE_DROPS)
        return first, partial(stepped, _RATE_DROPS)

    def _load_first_task(self, other: Path) -> TaskResult | None:
        shared = {*Training.__struct_fields__, *Study.__struct_fields__} - {"epochs", "scenario"}
        shared |= {"first_epochs", "first_sgd", "first_quick", "first_classes", "images"}
        ours = {name: value for name, value in self.description().items() if name in shared}
        require_same(other, ours, "Its first task would differ: leave out --first-task-from.")
        if not (other / _FIRST_TASK).exists():
            raise InputError(f"The run in {other} has not finished its first task. Resume it.")
        return self._load(other / _FIRST_TASK)[0]

    def _save(
        self, name: str, learned: TaskResult | None, unfinished: dict[str, Any] | None = None
    ) -> None:
        finished = learned and {
            "network": learned.network.state_dict(),
            "memory": list(learned.group_means),
            "scores": [list(result) for result in learned.scores],
        }
        buffer = io.BytesIO()
        torch.save({"format": _FORMAT, "learned": finished, "midway": unfinished}, buffer)
        write_atomically(self.folder / name, buffer.getvalue())

    def _load(self, path: Path) -> tuple[TaskResult | None, dict[str, Any] | None]:
        try:
            saved = torch.load(path, self.hardware.processor, weights_only=True)
            if saved["format"] != _FORMAT:
                raise StateError(f"{path} is from another version of fcil. Resume it with that.")
            if saved["learned"] is None:
                return None, saved["midway"]
            scores = [TaskScore(*result) for result in saved["learned"]["scores"]]
            sizes = [len(task) for task in self.tasks[: len(scores)]]
            network = Network(self.settings, sum(sizes), sizes[-1]).move_to(self.hardware.processor)
            network.load_state_dict(saved["learned"]["network"])
            group_means = GroupMeans(*saved["learned"]["memory"])
            return TaskResult(network, group_means, scores), saved["midway"]
        except (pickle.UnpicklingError, EOFError, OSError, RuntimeError, LookupError) as error:
            raise StateError(
                f"{path} is damaged or holds more than tensors. Remove it to start again."
            ) from error
