"""What each subcommand of `fcil-fleet` does."""

from argparse import Namespace
from dataclasses import fields, replace
from typing import TYPE_CHECKING

import msgspec

from fcil_fleet.reporting.units import duration
from fcil_fleet.testing.links import LinkProfile
from fcil_learning.methods.registry import DEFAULT_METHOD, MASKED_METHOD, method_named
from fcil_proto.commands.display import print_table, progress_bars, size
from fcil_proto.errors import InputError

if TYPE_CHECKING:
    from fcil_datasets.splits import Dataset
    from fcil_fleet.simulation.experiment import Experiment
    from fcil_fleet.simulation.results import SimulationResult

_PASSED_ON = (
    *("alpha", "order_seed", "floor", "upgrade_to", "upgrade_at", "upgrade_refine"),
    *("throttle", "dropout", "slow", "slowdown"),
)
_MASKED_SETTINGS = ("epsilon", "public", "batch_views")


def simulate(arguments: Namespace) -> None:
    from fcil_fleet.reporting.terminal import print_runs
    from fcil_fleet.simulation.engines import engine
    from fcil_fleet.simulation.run import simulate as run_experiment
    from fcil_fleet.simulation.scenario_features import ScenarioFeatures

    experiments = _experiments(arguments)
    if arguments.out:
        arguments.out.mkdir(parents=True, exist_ok=True)
    with engine(arguments.ray) as running, progress_bars() as bars:
        bar = bars.add_task("")

        def report(stage: str, done: int, total: int) -> None:
            bars.update(bar, description=stage, completed=done, total=total)

        material = ScenarioFeatures(experiments[0], running, report)
        runs: list[SimulationResult] = []
        for each in experiments:
            references = next((run.references for run in runs if run.seed == each.seed), None)
            runs.append(run_experiment(each, running, report, material, references))
            if _compares_privacy(experiments) and each.privacy == "masked":
                runs[-1].variant = "masked" + (f", ε = {each.epsilon:g}" if each.epsilon else "")
    print_runs(runs)
    if arguments.out:
        from fcil_fleet.reporting.report import write_report

        write_report(runs, arguments.out)
        print(f"Wrote results.json, report.html and CSV files to {arguments.out}.")


def _experiments(arguments: Namespace) -> list["Experiment"]:
    """Return an experiment for each privacy, method and seed.

    All are checked before an extractor is exported.
    """
    from fcil_aggregator.settings import read_values
    from fcil_fleet.simulation import defaults
    from fcil_fleet.simulation.conditions import Teaching
    from fcil_fleet.simulation.experiment import Experiment
    from fcil_learning.evaluation.scenario import Scenario

    link = LinkProfile.parse(arguments.link) if arguments.link else None
    teaching = Teaching(**{each.name: getattr(arguments, each.name) for each in fields(Teaching)})
    scenario = Scenario.parse(arguments.scenario) if arguments.scenario else None
    settings = read_values(arguments.config) if arguments.config else {}
    dataset = _dataset(arguments)
    scenario = scenario or defaults.scenario_for(dataset)
    scenario.tasks(dataset.classes)  # Refused now, not after an export.
    base = Experiment(
        dataset=dataset,
        scenario=scenario,
        extractor=arguments.extractor,
        devices=arguments.devices or len(dataset.sites) or defaults.devices_for(dataset),
        settings=settings,
        link=link,
        teaching=teaching,
        **{key: getattr(arguments, key) for key in _PASSED_ON},
    )
    methods = arguments.method or ([settings["method"]] if "method" in settings else [])
    epsilon = settings.get("epsilon") if arguments.epsilon is None else arguments.epsilon
    fleets = _fleets(arguments.privacy, epsilon, methods)
    experiments = [
        replace(base, privacy=privacy, epsilon=own_epsilon, method=method, seed=seed)
        for privacy, own_epsilon, method in fleets
        for seed in dict.fromkeys(arguments.seed or [settings.get("seed", 0)])
    ]
    if _compares_privacy(experiments):
        plain = {key: value for key, value in settings.items() if key not in _MASKED_SETTINGS}
        experiments = [
            replace(each, settings=plain) if each.privacy == "floor" else each
            for each in experiments
        ]
    if base.extractor or dataset.features:
        return experiments
    extractor = defaults.extractor_for(dataset)
    return [replace(each, extractor=extractor) for each in experiments]


def _compares_privacy(experiments: list["Experiment"]) -> bool:
    return len({each.privacy for each in experiments}) > 1


def _fleets(
    privacies: list[str] | None, epsilon: float | None, methods: list[str]
) -> list[tuple[str | None, float | None, str]]:
    """Return the privacy, the ε and the method of each fleet to run.

    Where both privacies are compared, the ε is the masked fleets', and methods with rounds run
    unmasked only. If that is all of them, `Experiment` refuses the masked fleet.
    """
    from fcil_fleet.testing.in_process import is_masked

    methods = list(dict.fromkeys(methods))
    if privacies and len(set(privacies)) > 1:
        maskable = [name for name in methods if not method_named(name).has_rounds] or methods
        return _fleets(["floor"], None, methods) + _fleets(["masked"], epsilon, maskable)
    privacy = privacies[0] if privacies else None
    default = MASKED_METHOD if is_masked(privacy, epsilon) else DEFAULT_METHOD
    return [(privacy, epsilon, method) for method in methods or [default]]


def _dataset(arguments: Namespace) -> "Dataset":
    from fcil_datasets.splits import load_dataset, load_vectors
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
