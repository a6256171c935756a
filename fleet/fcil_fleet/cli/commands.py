"""What each subcommand of `fcil-fleet` does."""

from argparse import Namespace
from dataclasses import fields, replace
from typing import TYPE_CHECKING

import msgspec

from fcil_fleet.reporting.units import duration
from fcil_fleet.testing.links import LinkProfile
from fcil_learning.methods.registry import DEFAULT_METHOD, MASKED_METHOD
from fcil_proto.commands.display import print_table, progress_bars, size
from fcil_proto.errors import InputError

if TYPE_CHECKING:
    from fcil_edge.datasets.splits import Dataset
    from fcil_fleet.simulation.experiment import Experiment
    from fcil_fleet.simulation.results import Result

_PASSED_ON = (
    *("alpha", "order_seed", "floor", "upgrade_to", "upgrade_at", "upgrade_refine"),
    *("privacy", "epsilon"),
    *("throttle", "dropout", "slow", "slowdown"),
)


def simulate(arguments: Namespace) -> None:
    from fcil_fleet.reporting.terminal import print_runs
    from fcil_fleet.simulation.engines import engine
    from fcil_fleet.simulation.run import simulate as run_experiment
    from fcil_fleet.simulation.scenario_features import ScenarioFeatures

    base = _experiment(arguments)
    if arguments.out:
        arguments.out.mkdir(parents=True, exist_ok=True)
    experiments = [
        replace(base, method=method, seed=seed)
        for method in dict.fromkeys(arguments.method or [base.method])
        for seed in dict.fromkeys(arguments.seed or [base.seed])
    ]
    with engine(arguments.ray) as running, progress_bars() as bars:
        bar = bars.add_task("")

        def report(stage: str, done: int, total: int) -> None:
            bars.update(bar, description=stage, completed=done, total=total)

        material = ScenarioFeatures(base, running, report)
        runs: list[Result] = []
        for each in experiments:
            references = next((run.references for run in runs if run.seed == each.seed), None)
            runs.append(run_experiment(each, running, report, material, references))
    print_runs(runs)
    if arguments.out:
        from fcil_fleet.reporting.report import write_report

        write_report(runs, arguments.out)
        print(f"Wrote results.json, report.html and CSV files to {arguments.out}.")


def _experiment(arguments: Namespace) -> "Experiment":
    from fcil_aggregator.settings import read_values
    from fcil_fleet.simulation import defaults
    from fcil_fleet.simulation.conditions import Teaching
    from fcil_fleet.simulation.experiment import Experiment
    from fcil_fleet.testing.in_process import is_masked
    from fcil_learning.evaluation.scenario import Scenario

    link = LinkProfile.parse(arguments.link) if arguments.link else None
    teaching = Teaching(**{each.name: getattr(arguments, each.name) for each in fields(Teaching)})
    scenario = Scenario.parse(arguments.scenario) if arguments.scenario else None
    settings = read_values(arguments.config) if arguments.config else {}
    masked = is_masked(arguments.privacy, arguments.epsilon)
    dataset = _dataset(arguments)
    scenario = scenario or defaults.scenario_for(dataset)
    scenario.tasks(dataset.classes)  # Refused now, not after an export.
    experiment = Experiment(
        dataset=dataset,
        scenario=scenario,
        extractor=arguments.extractor,
        devices=arguments.devices or len(dataset.sites) or defaults.devices_for(dataset),
        settings=settings,
        link=link,
        teaching=teaching,
        method=settings.get("method", MASKED_METHOD if masked else DEFAULT_METHOD),
        seed=settings.get("seed", 0),
        **{key: getattr(arguments, key) for key in _PASSED_ON},
    )
    if experiment.extractor or dataset.features:
        return experiment
    return replace(experiment, extractor=defaults.extractor_for(dataset))


def _dataset(arguments: Namespace) -> "Dataset":
    from fcil_edge.datasets.splits import load_dataset, load_vectors
    from fcil_fleet.simulation import defaults

    path, by_site = arguments.data, arguments.split == "folders"
    if path is None:
        dataset = defaults.digits()
    elif path.suffix.lower() == ".npz":
        dataset = load_vectors(path)
    else:
        dataset = load_dataset(path, by_site=by_site)
    if by_site and not dataset.sites:
        raise InputError(
            "--split folders needs --data with train/SITE/CLASS/, or an .npz with train_device."
        )
    if arguments.split == "dirichlet":
        dataset = replace(dataset, train=replace(dataset.train, sites=None))
    if arguments.validation:
        dataset = dataset.validation()
    if arguments.per_class:
        dataset = replace(dataset, train=dataset.train.limited(arguments.per_class))
    return dataset


def cost(arguments: Namespace) -> None:
    from fcil_fleet.capacity.cost import Workload, estimate, idle_bytes_per_month

    workload = Workload(
        classes=arguments.classes,
        new_classes=arguments.new_classes or max(1, arguments.classes // 10),
        **{key: getattr(arguments, key) for key in ("images", "features", "devices", "alpha")},
    )
    link, tasks = LinkProfile.parse(arguments.link), arguments.tasks_per_month
    costs = {
        name: estimate(workload, name, link, tasks) for name in [*arguments.method, "full-model"]
    }
    if arguments.json:
        content = {"methods": costs, "idle_bytes_per_month": idle_bytes_per_month()}
        print(msgspec.json.encode(content).decode())
        return
    print(
        f"A device's cost when {workload.devices} devices add {workload.new_classes} classes of "
        f"{workload.images} images, making {workload.classes}; {tasks} such tasks a month."
    )
    print_table(
        ["Method", "Up", "Down", "A task", "A month", "Time for a task", "Time a month"],
        [
            [
                name.replace("full-model", "full-model FedAvg"),
                *map(size, (c.bytes_up, c.bytes_down, c.bytes_per_task, c.bytes_per_month)),
                *map(duration, (c.seconds_per_task, c.seconds_per_month)),
            ]
            for name, c in costs.items()
        ],
    )
    print("Times are on the link alone. `fcil-edge bench` measures a device's computing.")
    print(
        f"A device that stays connected adds {size(idle_bytes_per_month())} a month in heartbeats."
    )
