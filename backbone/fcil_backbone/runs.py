"""A run: its tasks, a folder that it can resume from, and its progress bars."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from filelock import FileLock, Timeout
from rich.progress import TaskID

from fcil_backbone.settings import FORMAT_1_VALUES, Study, check_classes
from fcil_datasets.splits import Dataset
from fcil_learning.evaluation.scenario import Scenario
from fcil_proto.commands import display
from fcil_proto.errors import InputError, StateError
from fcil_proto.files import write_atomically

Report: TypeAlias = Callable[[str, int, int], None]
"""A callback that takes what is being done, how many steps are done, and how many there are."""

_SETTINGS = "settings.json"


def plan(data: Dataset, study: Study) -> tuple[Dataset, list[list[str]]]:
    """Return the images that `study` uses, and the classes of each of its tasks."""
    data = data.validation() if study.validation else data
    data = data if study.per_class is None else data.limited(study.per_class)
    tasks = Scenario.parse(study.scenario).tasks(data.classes, study.order_seed)
    check_classes(tasks[0])
    for task in tasks:
        if not data.test.only(task):
            raise InputError(f"The task of {task[0]!r} has no test images. Add some.")
    return data, tasks


def describe(data: Dataset, tasks: list[list[str]]) -> dict[str, Any]:
    """Return enough about the data to notice that a rerun was given other data."""
    images = [len(data.train), len(data.test)]
    return {"first_classes": tasks[0], "later_classes": tasks[1:], "images": images}


@contextmanager
def locked_run_folder(folder: Path, settings: Mapping[str, Any]) -> Iterator[None]:
    """Hold `folder` for the run with `settings`, which is new or was begun there."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise StateError(f"Another run is using {folder}. Wait, or give another --out.") from None
    with held:
        if (folder / _SETTINGS).exists():
            require_same(folder, settings, "Repeat its options to resume, or give another --out.")
        else:
            write_json(folder / _SETTINGS, settings)
        yield


def require_same(folder: Path, settings: Mapping[str, Any], remedy: str) -> None:
    """Raise unless the run in `folder` has each of `settings`."""
    try:
        stored = {**FORMAT_1_VALUES, **json.loads((folder / _SETTINGS).read_bytes())}
    except (FileNotFoundError, ValueError, TypeError):
        raise InputError(f"{folder} holds no run, or its {_SETTINGS} is damaged.") from None
    differences = [
        name if isinstance(value, list) else f"{name} ({stored.get(name)}, not {value})"
        for name, value in settings.items()
        if stored.get(name) != value
    ]
    if differences:
        raise InputError(f"The run in {folder} differs in {', '.join(differences)}. {remedy}")


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_atomically(path, json.dumps(content, indent=2).encode() + b"\n")


@contextmanager
def progress_bars() -> Iterator[Report]:
    """Show one bar on stderr for each thing reported. A log file gets a line for each tenth."""
    bars: dict[str, TaskID] = {}
    with display.progress_bars() as progress:

        def report(what: str, done: int, total: int) -> None:
            if what not in bars:
                bars[what] = progress.add_task(what, total=total, completed=done)
            progress.update(bars[what], completed=done)
            if progress.disable and 10 * done // total > 10 * (done - 1) // total:
                print(f"{what}: {done}/{total}", file=sys.stderr)

        yield report
