"""Fleets of plain vectors against scikit-learn, for docs/benchmarks/accuracy.md.

python benchmarks/vectors.py [--method NAME] [--seed N] [CASE ...]
"""

import argparse

import numpy as np
from sklearn import datasets
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fcil_datasets.splits import Dataset, Split
from fcil_fleet.simulation.experiment import Experiment
from fcil_fleet.simulation.run import simulate
from fcil_learning.evaluation.scenario import Scenario

CLASSES, ROWS = 10, 2400


def gaussian(features, apart):
    """Signed, with correlated columns."""
    rng = np.random.default_rng(features)
    labels = np.arange(ROWS) % CLASSES
    centres = rng.normal(size=(CLASSES, features)) * apart / features**0.5
    mixing = np.eye(features) + 0.5 * rng.normal(size=(features, features)) / features**0.5
    return (centres[labels] + rng.normal(size=(ROWS, features))) @ mixing, labels


def unscaled(rows, labels):
    """Each column 1,000 of its own units from zero, and units that span a thousandfold."""
    columns = np.arange(rows.shape[1])
    return (rows + 1000 * (-1) ** columns) * np.geomspace(0.01, 10, len(columns)), labels


def lengths():
    """The classes differ only in how long their vectors are."""
    rng, labels = np.random.default_rng(0), np.arange(ROWS) % CLASSES
    return (3 + labels[:, None]) * rng.normal(size=16) + rng.normal(size=(ROWS, 16)), labels


CASES = {
    "digits": lambda: (*datasets.load_digits(return_X_y=True), "6+2x2"),
    "digits-unscaled": lambda: (*unscaled(*datasets.load_digits(return_X_y=True)), "6+2x2"),
    "iris": lambda: (*datasets.load_iris(return_X_y=True), "2,1"),
    "wine": lambda: (*datasets.load_wine(return_X_y=True), "2,1"),
    "breast-cancer": lambda: (*datasets.load_breast_cancer(return_X_y=True), "2"),
    "signed-128": lambda: (*gaussian(128, 3), "6+2x2"),
    "unscaled-128": lambda: (*unscaled(*gaussian(128, 3)), "6+2x2"),
    "unscaled-4": lambda: (*unscaled(*gaussian(4, 5)), "6+2x2"),
    "lengths-16": lambda: (*lengths(), "6+2x2"),
}


def accuracies(case, method, seed):
    """The fleet's final accuracy, its two references', and logistic regression's and LDA's."""
    rows, labels, scenario = CASES[case]()
    order = np.random.default_rng(seed).permutation(len(rows))
    everything = Split(list(rows[order].astype(np.float32)), list(map(str, labels[order])))
    train, test = everything.hold_out(4)
    run = simulate(
        Experiment(
            dataset=Dataset(case, train, test),
            scenario=Scenario.parse(scenario),
            extractor=None,
            devices=4,
            method=method,
            seed=seed,
        )
    )
    found = [each.final_accuracy for each in (run, *run.references.values())]
    for model in LogisticRegression(max_iter=1000), LinearDiscriminantAnalysis():
        peer = make_pipeline(StandardScaler(), model).fit(np.float64(train.images), train.labels)
        found.append(100 * peer.score(np.float64(test.images), test.labels))
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--method", default="fclpf-warm")
    parser.add_argument("--seed", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    print("| Data | Fleet | In one place | Alone | Logistic regression | LDA |")
    for case in arguments.cases:
        means = np.mean([accuracies(case, arguments.method, s) for s in arguments.seed], axis=0)
        print(f"| {case} |", " | ".join(f"{mean:.1f}" for mean in means), "|", flush=True)


if __name__ == "__main__":
    main()
