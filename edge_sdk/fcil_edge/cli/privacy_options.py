"""The options that say what a device may reveal, for every subcommand that connects."""

import argparse

NAMES = "helper", "epsilon", "allow"


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("privacy").add_argument
    add("--helper", metavar="CODE", help="needed once in a masked fleet; or set FCIL_HELPER")
    add("--epsilon", type=float, metavar="E", help="share only with this much noise, or more")
    add(
        "--allow",
        action="append",
        default=[],
        metavar="NAME",
        help="agree to a method, or to 'masked' or 'floor', that reveals more than before",
    )
