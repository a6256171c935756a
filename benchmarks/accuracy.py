"""The accuracy and byte figures of docs/benchmarks/accuracy.md, one section a run.

    python benchmarks/accuracy.py SECTION --data CIFAR_FOLDER --extractors FOLDER

Extractors that FOLDER lacks are exported into it, and features are cached.
"""

import argparse
import contextlib
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from statistics import fmean, pstdev
from unittest import mock

import numpy as np

from fcil_datasets.splits import load_dataset
from fcil_edge import LearnError
from fcil_fleet import Fleet
from fcil_fleet.reporting.report import write_report
from fcil_fleet.simulation import scoring
from fcil_fleet.simulation.engines import Local
from fcil_fleet.simulation.experiment import Experiment
from fcil_fleet.simulation.run import Run
from fcil_fleet.simulation.scenario_features import ScenarioFeatures
from fcil_learning.evaluation.scenario import Scenario
from fcil_learning.heads import packing
from fcil_learning.methods import warm
from fcil_proto import means

EXTRACTORS = {
    "wide128": {},
    "last128": {"features": "last"},
    "wide64": {"size": 64},
    "dinov2140": {"weights": "timm/vit_small_patch14_dinov2.lvd142m", "size": 140},
    "dinov2": {"weights": "timm/vit_small_patch14_dinov2.lvd142m", "size": 112},
}
SEEDS = (0, 1, 2)


class Lab:
    def __init__(self, data, folder):
        self.dataset, self._folder = load_dataset(data), folder
        self._materials = lru_cache(1)(self._material)

    def extractor(self, name):
        file = self._folder / f"{name}.onnx"
        if not file.exists():
            from fcil_export.export import export_extractor

            self._folder.mkdir(parents=True, exist_ok=True)
            calibration = self.dataset.train.limited(3).images
            export_extractor(file, calibration=calibration, **EXTRACTORS[name])
        return file

    def experiment(self, extractor="wide128", scenario="50+5x10", **options):
        scenario, file = Scenario.parse(scenario), self.extractor(extractor)
        return Experiment(dataset=self.dataset, scenario=scenario, extractor=file, **options)

    def material(self, extractor="wide128", scenario="50+5x10", upgrade_to=None):
        return self._materials(extractor, scenario, upgrade_to)

    def _material(self, extractor, scenario, upgrade_to):
        experiment = self.experiment(extractor, scenario, upgrade_to=upgrade_to)
        return ScenarioFeatures(experiment, Local(), lambda *_: None)

    def row(self, label, seeds=(0,), extractor="wide128", scenario="50+5x10", **options):
        """Run once a seed, and print the means as a row of a Markdown table."""
        material = self.material(extractor, scenario, options.get("upgrade_to"))
        experiment, results, seconds = self.experiment(extractor, scenario, **options), [], []
        for seed in seeds:
            with contextlib.ExitStack() as stack:
                run = Run(replace(experiment, seed=seed), material, Local(), stack)
                for task in range(len(material.tasks)):
                    run.run_task(task)
                results.append(run.result())
                seconds += run.cpu_seconds[1:]

        def mean(figure):
            return fmean(map(figure, results))

        finals = [result.final_accuracy for result in results]
        later = [task for result in results for task in result.tasks[1:]]
        by_task = np.mean([result.tasks[-1].by_task for result in results], axis=0)
        cells = [
            label,
            f"{mean(lambda r: r.average_accuracy):.2f}",
            f"{fmean(finals):.2f}" + f" ± {pstdev(finals):.2f}" * (len(seeds) > 1),
            f"{mean(lambda r: r.average_forgetting):.2f}",
            f"{mean(lambda r: r.bytes_per_later_task) / 1e3:.1f} KB",
            f"busiest {fmean(task.bytes_busiest_device for task in later) / 1e3:.0f} KB",
            f"dearest task {max(t.bytes for t in later) / 1e3:.1f} KB",
            f"first task {mean(lambda r: r.tasks[0].bytes) / 1e3:.0f} KB",
            f"device CPU {1e3 * fmean(seconds):.0f} ms",
            f"ECE {mean(lambda r: r.calibration_error):.1f}",
            f"AUROC {mean(lambda r: r.unknown_auroc or 0):.1f}",
            f"by task {by_task[:6].round(1).tolist()}",
        ]
        print("| " + " | ".join(cells) + " |", flush=True)
        return results


def methods(lab, out):
    runs = lab.row("fclpf-warm", SEEDS) + lab.row("prototypes", SEEDS, method="prototypes")
    for method in "fclpf", "fedavg", "fedprox":
        runs += lab.row(f"{method}, raw", method=method)
    lab.row("fclpf, transformed", method="fclpf", settings={"transform": "sqrt-l2"})
    if out:
        out.mkdir(parents=True, exist_ok=True)
        write_report(runs, out)


def last(lab, out):
    lab.row("fclpf-warm", extractor="last128")
    lab.row("prototypes", SEEDS, "last128", method="prototypes")
    for method in "fclpf", "fedavg":
        lab.row(f"{method}, raw", extractor="last128", method=method)
    for label, settings in ("transformed", {"transform": "sqrt-l2"}), ("k = 2", {"components": 2}):
        lab.row(f"fclpf, {label}", extractor="last128", method="fclpf", settings=settings)


def ablation(lab, out):
    plain = {"method": "prototypes", "settings": {"training": False}}
    raw = {"method": "prototypes", "settings": {"training": False, "transform": "none"}}
    lab.row("discriminant, last, raw", extractor="last128", **raw)
    lab.row("discriminant, last", extractor="last128", **plain)
    lab.row("discriminant, wide", **plain)
    lab.row("no defence", SEEDS, settings={"defence": False})


def fleets(lab, out):
    lab.row("Dirichlet 0.1", SEEDS, alpha=0.1)
    for devices in 1, 5:
        lab.row(f"{devices} devices", SEEDS, devices=devices)
    lab.row("500 devices, floor 1", SEEDS, devices=500, floor=1)
    for scenario in "50+10x5", "40+20x3":
        lab.row(scenario, SEEDS, scenario=scenario)


def dinov2(lab, out):
    lab.row("DINOv2-small, 112 px", SEEDS, "dinov2")
    lab.row("DINOv2-small, 140 px", SEEDS, "dinov2140")


def upgrade(lab, out):
    lab.row("stay at 64 px", extractor="wide64")
    move = {"extractor": "wide64", "upgrade_to": lab.extractor("wide128")}
    lab.row("at task 1", **move)
    lab.row("at task 1, not refined", **move, upgrade_refine=False)
    lab.row("at task 5", **move, upgrade_at=5)
    lab.row("to DINOv2 at task 1", extractor="wide128", upgrade_to=lab.extractor("dinov2"))


def steps(lab, out):
    """Accuracy against bytes, with every rounding step finer or coarser by one factor."""
    steps = (packing, "_STEP"), (means, "_STEP"), (warm, "_GRADIENT_STEP")
    for factor in 0.5, 1, 2, 3:
        with contextlib.ExitStack() as stack:
            for module, name in steps:
                stack.enter_context(mock.patch.object(module, name, factor * getattr(module, name)))
            lab.row(f"steps x {factor}")


def afresh(fleet):
    """The fleet's head, rounded with no regard to the last."""
    with mock.patch.object(packing, "_STEP_DRIFT", 1):
        fleet.operator.rename_class(*[fleet[0].classes[0]] * 2)
        fleet.sync()
    return fleet[0].head


def listener(lab, out):
    """What ten new images of one class cost a device that only listens."""
    material = lab.material()
    (features,), (test,) = material.train.values(), material.test.values()
    order = np.random.default_rng(0).permutation(len(features))
    for images in 5000, 30_000:
        with Fleet(5, extractor=lab.extractor("wide128")) as fleet:

            def teach(device, rows):
                labels = [material.names[label] for label in material.train_labels[rows]]
                with contextlib.suppress(LearnError):  # The odd image is in two classes.
                    device.learn_features(features[rows], labels)

            def accuracy(head):
                guesses = scoring.guess(head, test, material.names)
                return f"{100 * np.mean(guesses.classes == material.test_labels):.2f}"

            with fleet.task():
                for device, rows in zip(fleet.devices, np.split(order[:images], 4), strict=False):
                    teach(device, rows)
            before, costs, unused = accuracy(fleet[4].head), [], order[images:]
            for label in range(20):
                start = fleet[4].traffic.total.total
                with fleet.task():
                    teach(fleet[0], unused[material.train_labels[unused] == label][:10])
                costs.append(fleet[4].traffic.total.total - start)
            print(
                f"| {images} images | median {np.median(costs):.0f} B | most {max(costs)} B "
                f"| accuracy {before}, and after 20 such tasks {accuracy(fleet[4].head)} "
                f"| with no last head to keep to {accuracy(afresh(fleet))} |",
                flush=True,
            )


def tiny(lab, out):
    """For --data TINY_IMAGENET_FOLDER."""
    for scenario in "100+5x20", "100+10x10", "100+20x5":
        lab.row(scenario, scenario=scenario)


def main(description, *sections):
    by_name = {section.__name__: section for section in sections}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("sections", nargs="+", choices=by_name)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--extractors", type=Path, required=True)
    parser.add_argument("--validation", action="store_true", help="for tuning: no test images")
    parser.add_argument("--out", type=Path, help="receives the report of the `methods` section")
    arguments = parser.parse_args()
    lab = Lab(arguments.data, arguments.extractors)
    if arguments.validation:
        lab.dataset = lab.dataset.validation()
    for name in arguments.sections:
        print(f"## {name}", flush=True)
        by_name[name](lab, arguments.out)


if __name__ == "__main__":
    main(__doc__, methods, last, ablation, fleets, dinov2, upgrade, steps, listener, tiny)
