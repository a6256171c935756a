"""The features that a simulation's devices learn and are tested on."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from fcil_datasets.splits import Split
from fcil_edge.inference.extractor import Extractor
from fcil_edge.teaching.tables import listed
from fcil_fleet.simulation.cache import cached_features
from fcil_fleet.simulation.conditions import filmed
from fcil_fleet.simulation.engines import Local
from fcil_fleet.simulation.experiment import Experiment
from fcil_proto.arrays import Floats, Ints
from fcil_proto.errors import InputError
from fcil_proto.vectors import vector_space_id

Report = Callable[[str, int, int], None]
"""A function that is told a stage's name, how much of it is done, and how much there is."""
VECTORS = "simulation"
"""The name of the space, if the data is plain vectors."""


class ScenarioFeatures:
    """The features of a scenario's images, by feature space. Several runs may share it."""

    def __init__(self, experiment: Experiment, engine: Local, report: Report) -> None:
        self.tasks = experiment.scenario.tasks(experiment.dataset.classes, experiment.order_seed)
        self.names = [name for task in self.tasks for name in task]
        train, test = (
            s.only(self.names) for s in (experiment.dataset.train, experiment.dataset.test)
        )
        self.train_labels, self.test_labels = self._numbers(train), self._numbers(test)
        if not test:
            raise InputError(
                f"No class of the scenario {experiment.scenario} has a test image. Add some, or "
                "use --validation."
            )
        self.notes = experiment.dataset.notes
        """Sentences on what the data has that is not used, or not scored."""
        if spare := sorted(set(experiment.dataset.classes) - set(self.names)):
            self.notes.append(f"Not used: {listed(spare)}, for which the scenario has no task.")
        if untested := sorted(set(self.names) - set(test.labels)):
            self.notes.append(f"Not scored: {listed(untested)}, with no test images.")
        self.files = [file for file in (experiment.extractor, experiment.upgrade_to) if file]
        self.extractors = [Extractor(file) for file in self.files]
        self.train: dict[str, Floats] = {}
        self.test: dict[str, Floats] = {}
        self.sites = train.sites or []
        self.spaces = [extractor.info.space for extractor in self.extractors]
        self._images = [*train.images, *test.images]
        if experiment.dataset.features:
            self.spaces = [space := vector_space_id(VECTORS)]
            self.train[space], self.test[space] = np.split(np.array(self._images), [len(train)])
        for file, extractor in zip(self.files, self.extractors, strict=True):
            progress = partial(report, "Features")
            features = cached_features(
                extractor, self._images, progress, partial(engine.embed, file)
            )
            self.train[extractor.info.space], self.test[extractor.info.space] = np.split(
                features, [len(train)]
            )

    def _numbers(self, split: Split) -> Ints:
        index = {name: number for number, name in enumerate(self.names)}
        return np.array([index[label] for label in split.labels], int)

    def frames(self, space: str, rows: Ints, *, is_dim: bool, burst: int = 1) -> Floats:
        """Return the features [N * burst, D] of the frames of the images at `rows`.

        The training images are numbered first, and the test images after them.
        """
        if burst == 1 and not is_dim:
            return self.train[space][rows]
        extractor = next(each for each in self.extractors if each.info.space == space)
        return filmed(extractor, [self._images[row] for row in rows], burst, is_dim=is_dim)

    def test_features(self, space: str, dim_rows: Ints) -> Floats:
        """Return all test images' features, with those at `dim_rows` as a dim site sees them."""
        features = self.test[space]
        if len(dim_rows):
            features = features.copy()
            features[dim_rows] = self.frames(space, len(self.train_labels) + dim_rows, is_dim=True)
        return features

    def source(self) -> str:
        """Return what the features come from, as a report names it."""
        if not self.extractors:
            return f"plain vectors of {self.train[self.spaces[0]].shape[1]} values"
        info = self.extractors[0].info
        return f"{info.name}, {info.precision}"

    def seconds_an_image(self) -> float:
        if not self.extractors:
            return 0.0
        started, sample = time.thread_time(), self._images[:32]
        self.extractors[0].embed(sample)
        return (time.thread_time() - started) / len(sample)
