"""The options of `fcil-fleet train`. The run itself is in `fcil_fleet.training`."""

import argparse

from fcil_backbone import options
from fcil_backbone.settings import Federation, Study
from fcil_learning.methods import METHOD_NAMES
from fcil_proto.commands.display import print_table

NETWORK_METHODS = ("network-fedavg", "network-fedprox")
FIGURES = ("average_accuracy", "final_accuracy", "average_forgetting")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run(parser)
    parser.add_argument(
        "--methods",
        nargs="*",
        choices=METHOD_NAMES + NETWORK_METHODS,
        default=["fclpf", "fclpf-warm"],
        metavar="NAME",
        help=f"how to learn the later tasks: {', '.join(METHOD_NAMES)} on the frozen extractor; "
        f"{', '.join(NETWORK_METHODS)} go on training all of it (default: fclpf fclpf-warm)",
    )
    options.add_hardware(parser)
    options.add_recipe(parser)
    options.add_settings(parser, Study, "data")
    options.add_settings(parser, Federation, "fleet")


def run(arguments: argparse.Namespace) -> None:
    from fcil_backbone.hardware import Hardware
    from fcil_backbone.runs import progress_bars
    from fcil_datasets.splits import load_dataset
    from fcil_fleet.training.run import FederatedRun

    preset = options.chosen_preset(arguments)
    training = FederatedRun(
        study=options.chosen(preset.study, arguments),
        federation=options.chosen(preset.federation, arguments),
        recipe=options.chosen_recipe(arguments),
        hardware=Hardware.choose(arguments.processor, arguments.precision),
        data=load_dataset(arguments.data),
        folder=arguments.out,
        weights=arguments.weights,
        int8=arguments.int8,
    )
    print(f"The first task's rounds take {training.first_task_cost()}.", flush=True)
    with progress_bars() as report:
        results = training.train(arguments.methods, report, arguments.first_task_from)
    print(f"The network's accuracy on the first task is {results['first_task_accuracy']:.2f}.")
    rows = [
        [method, *(f"{result[key]:.2f}" for key in FIGURES)]
        for method, result in results["methods"].items()
    ]
    if rows:
        print_table(["Method", "Average", "Final", "Forgetting"], rows)
    print(f"The extractor and results.json are in {arguments.out}.")
