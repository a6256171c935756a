"""Accuracy against speed for int8 ResNet-18, by input size and feature set."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from extraction_tools import exported, sample, start, table
from sklearn.covariance import shrunk_covariance
from sklearn.model_selection import StratifiedKFold

from fcil_datasets.splits import Split, folder_split
from fcil_edge.inference.extractor import Extractor
from fcil_export.comparison.timing import speeds
from fcil_proto.commands.running import positive, run
from fcil_proto.head import transform

SETTINGS = [("wide", size) for size in (64, 96, 128, 160, 224)]
SETTINGS += [("fast", 96), ("fast", 128), ("last", 128)]


def accuracy(model: Path, split: Split) -> float:
    """Percent right, for a linear discriminant on the features, by five-fold cross-validation."""
    features = transform(Extractor(model).embed(split.images), "sqrt-l2")
    classes, labels = np.unique(split.labels, return_inverse=True)
    right = 0
    for train, test in StratifiedKFold(5).split(features, labels):
        x, y = features[train], labels[train]
        means = np.array([x[y == label].mean(0) for label in range(len(classes))])
        residuals = x - means[y]
        weights = np.linalg.solve(shrunk_covariance(residuals.T @ residuals / len(x)), means.T)
        scores = features[test] @ weights - (means.T * weights).sum(0) / 2
        right += int((scores.argmax(1) == labels[test]).sum())
    return 100 * right / len(labels)


def measure(data: Path, per_class: int, folder: Path) -> None:
    split = sample(folder_split(data), per_class)
    files = {
        f"{features} {size} px": exported(
            folder, features=features, size=size, calibration=split.images[:128]
        )
        for features, size in SETTINGS
    }
    rivals = {name: Extractor(file).embed for name, file in files.items()}
    speed = speeds(rivals, split.images[:64], 7)
    print(f"\n{data}: {len(split):,} images of {len(set(split.labels))} classes, cross-validated")
    table(
        ["Extractor", "Accuracy, %", "Images per CPU-second"],
        [[name, f"{accuracy(files[name], split):.1f}", f"{speed[name]:.0f}"] for name in files],
    )


def benchmark(arguments: argparse.Namespace) -> None:
    start()
    with tempfile.TemporaryDirectory() as folder:
        measure(arguments.data, arguments.per_class, Path(folder))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="FOLDER", help="laid out as FOLDER/CLASS/image")
    parser.add_argument("--per-class", type=positive, default=50, metavar="N", help="(default: 50)")
    parser.set_defaults(run=benchmark)
    run(parser, "all")
