"""The test accuracy of extractor files, with few images a class and with all of them.

Heads come from the `prototypes` method, from groups of five. Features are cached.
"""

import argparse
from pathlib import Path

import numpy as np
from extraction_tools import start, table

from fcil_datasets.splits import Dataset, Split, load_dataset
from fcil_edge.inference.extractor import Extractor
from fcil_edge.inference.providers import PROVIDERS
from fcil_export.comparison.learning import ClassFeatures, learn_head, named_rightly
from fcil_fleet.simulation.cache import cached_features
from fcil_proto.commands.running import positive, run

FEW = 15


def class_features(extractor: Extractor, split: Split) -> ClassFeatures:
    if extractor.provider == "cpu":  # The cache does not tell providers apart.
        features = cached_features(extractor, split.images)
    else:
        features = extractor.embed(split.images)
    return {name: features[rows] for name, rows in split.members().items()}


def scores(extractor: Extractor, data: Dataset, draws: int) -> list[float]:
    """Percent right: the mean of `draws` heads from FEW images a class, and one head from all."""
    train, test = class_features(extractor, data.train), class_features(extractor, data.test)
    rng = np.random.default_rng(0)
    few = [{name: rng.permutation(own)[:FEW] for name, own in train.items()} for _ in range(draws)]
    *with_few, with_all = (
        100 * named_rightly(learn_head(taught, extractor.info.space), test) / len(data.test)
        for taught in (*few, train)
    )
    return [float(np.mean(with_few)), with_all]


def benchmark(arguments: argparse.Namespace) -> None:
    data = load_dataset(arguments.data)
    if arguments.validation:
        data = data.validation()
    classes = data.classes[: arguments.classes]
    train = data.train.only(classes).limited(arguments.per_class or len(data.train))
    data = Dataset(data.name, train, data.test.only(classes))
    start()
    print(f"{data.name}: {len(classes)} classes, tested on {len(data.test):,} images")
    rows = []
    for file in arguments.files:
        extractor = Extractor(file, provider=arguments.provider)
        figures = (f"{score:.1f}" for score in scores(extractor, data, arguments.draws))
        rows.append([f"{extractor.info.name}, {extractor.info.precision}", *figures])
    table(["Extractor", f"{FEW} a class, %", f"{len(data.train) // len(classes)} a class, %"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("files", type=Path, nargs="+", metavar="EXTRACTOR")
    add("--data", type=Path, required=True, metavar="FOLDER", help="such as CIFAR-100")
    add("--provider", choices=PROVIDERS, default="cpu", help="(default: cpu)")
    add("--classes", type=positive, metavar="N", help="only the first N (default: all)")
    add("--per-class", type=positive, metavar="N", help="training images (default: all)")
    add("--draws", type=positive, default=10, metavar="N", help="of the few images (default: 10)")
    add("--validation", action="store_true", help="test on a tenth of the training images")
    parser.set_defaults(run=benchmark)
    run(parser, "all")
