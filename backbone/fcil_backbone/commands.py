"""What each subcommand of `fcil-backbone` does."""

import contextlib
import logging
import signal
import threading
from argparse import Namespace
from pathlib import Path

import torch

from fcil_backbone.fcs import FcsRun
from fcil_backbone.federated import FleetNetwork, Trainer
from fcil_backbone.freezing import freeze
from fcil_backbone.hardware import Hardware
from fcil_backbone.options import chosen, chosen_recipe
from fcil_backbone.presets import FCS_PRESETS, PAPERS_PRESET
from fcil_backbone.runs import progress_bars, write_json
from fcil_backbone.scoring import score
from fcil_datasets.splits import Split, folder_split, load_dataset
from fcil_edge import Device
from fcil_edge.folders import image_files
from fcil_edge.inference.images import prepare
from fcil_export.build import ExportReport
from fcil_export.settings import check_output
from fcil_learning.evaluation.metrics import summary
from fcil_proto.commands.display import print_table
from fcil_proto.errors import ImageError, InputError, SyncTimeoutError
from fcil_proto.names import clean_name

_log = logging.getLogger(__name__)
_JOIN_SECONDS = 10


def fcs(arguments: Namespace) -> None:
    preset = FCS_PRESETS[arguments.preset or PAPERS_PRESET]
    study, settings = chosen(preset.study, arguments), chosen(preset.training, arguments)
    hardware = Hardware.choose(arguments.processor, arguments.precision)
    torch.backends.cudnn.benchmark = True  # A task has two batch shapes, and many steps of each.
    out: Path = arguments.out
    run = FcsRun(load_dataset(arguments.data), study, settings, hardware, out)
    with progress_bars() as report:
        learned = run.train(report, arguments.first_task_from)
    results = summary(learned.scores)
    write_json(out / "results.json", results)
    rows = [(task, x.classes, f"{x.accuracy:.2f}") for task, x in enumerate(learned.scores)]
    print_table(["Task", "Classes", "Accuracy"], rows)
    print(
        f"Average accuracy {results['average_accuracy']:.2f}, final {results['final_accuracy']:.2f}"
        f", forgetting {results['average_forgetting']:.2f}."
    )
    exported = freeze(
        learned.network,
        settings.size,
        out / "extractor.onnx",
        origin="fcs",
        features=arguments.features,
        calibration=run.data.train.only(run.tasks[-1]).images if arguments.int8 else None,
    )
    _print_export(exported)
    prototypes = out / "prototypes.safetensors"
    if arguments.features == "last":
        learned.group_means.write(prototypes, run.classes, exported.info.space)
        print(f"Wrote {prototypes}: {len(run.classes)} classes.")
    else:
        prototypes.unlink(missing_ok=True)
        print("Wrote no prototypes: FCS calibrates only those of --features last.")


def start(arguments: Namespace) -> None:
    check_output(arguments.output)
    recipe, classes = chosen_recipe(arguments), _class_names(arguments.classes)
    FleetNetwork.start(recipe, classes, arguments.seed, arguments.weights).write(arguments.output)
    print(f"Wrote {arguments.output}: {len(classes)} classes.")


def device(arguments: Namespace) -> None:
    _log_to_stderr()
    hardware = Hardware.choose(arguments.processor, arguments.precision)
    images = _readable(folder_split(arguments.folder))
    stopped = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopped.set())
    trainer = Trainer(images, hardware, arguments.min_images)
    with Device(arguments.state, join=arguments.join, trainer=trainer) as member:
        # A refusal ends the command, but an aggregator that is not up yet is waited for.
        with contextlib.suppress(SyncTimeoutError):
            member.sync(_JOIN_SECONDS)
        _log.info("Waiting for rounds, with %d images. Stop with Ctrl-C.", len(images))
        stopped.wait()


def evaluate(arguments: Namespace) -> None:
    hardware = Hardware.choose(arguments.processor)
    trained, found = FleetNetwork.read(arguments.network), folder_split(arguments.folder)
    images = found.spelled_as(trained.classes)
    if not images:
        raise InputError(
            f"{arguments.folder} has none of the network's classes, such as {trained.classes[0]!r}."
        )
    result = score(trained.network, images, [trained.classes], trained.recipe.size, hardware)
    print(
        f"Accuracy {result.accuracy:.2f} on {len(images)} images; "
        f"{len(found) - len(images)} of other classes were left out."
    )


def export(arguments: Namespace) -> None:
    trained = FleetNetwork.read(arguments.network)
    exported = freeze(
        trained.network,
        trained.recipe.size,
        arguments.output,
        origin="federated",
        features=arguments.features or trained.recipe.features,
        calibration=arguments.calibration and image_files(arguments.calibration),
    )
    _print_export(exported)


def _log_to_stderr() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s")
    for package in "fcil_backbone", "fcil_edge":
        logging.getLogger(package).setLevel(logging.INFO)


def _print_export(report: ExportReport) -> None:
    for reason in report.unreadable:
        _log.warning("%s", reason)
    print(
        f"Wrote {report.path}: {report.info.precision}, {report.info.dim} features, "
        f"mean cosine to torch {report.mean_cosine:.4f}."
    )


def _class_names(path: Path) -> list[str]:
    if path.is_dir():
        return [clean_name(name) for name in dict.fromkeys(folder_split(path).labels)]
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. List one class name a line.") from None
    return [clean_name(line) for line in lines if line.strip()]


def _readable(images: Split) -> Split:
    """Leave out damaged files now, so that they do not cost the device every round."""
    kept = []
    for index, image in enumerate(images.images):
        try:
            prepare(image, 8)
            kept.append(index)
        except ImageError as error:
            _log.warning("%s", error)
    return images.take(kept)
