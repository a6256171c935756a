"""The subcommand `fcil-fleet load`."""

import argparse

import msgspec

from fcil_proto.commands.display import print_table
from fcil_proto.commands.running import positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--devices", type=positive, required=True, metavar="N", help="how many to run")
    add("--classes", type=positive, default=100, metavar="N", help="in each task (default: 100)")
    add(
        "--features",
        type=positive,
        default=512,
        metavar="N",
        help="values in a feature (default: 512)",
    )
    add("--tasks", type=positive, default=1, metavar="N", help="how many to run (default: 1)")
    add("--rounds", type=positive, metavar="N", help="of fedavg, with every device in each")
    add("--sync-only", action="store_true", help="each device connects only to share or to fetch")
    add("--no-tls", action="store_true", help="leave the links unencrypted")
    add("--restart", action="store_true", help="then kill the aggregator, and time the return")
    add("--database", metavar="URL", help="an empty PostgreSQL database to use")
    add("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> None:
    from fcil_fleet.capacity.load import Load, run_load

    options = {key: getattr(arguments, key) for key in Load.__struct_fields__ if key != "tls"}
    figures = run_load(Load(**options, tls=not arguments.no_tls))
    if arguments.json:
        print(msgspec.json.encode(figures).decode())
    else:
        print_table(["Measure", "Value"], [(k.replace("_", " "), v) for k, v in figures.items()])
