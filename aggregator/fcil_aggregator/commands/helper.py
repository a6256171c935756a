"""The subcommands of `aggregator helper`."""

import contextlib
import shlex
from argparse import Namespace

from fcil_aggregator.commands.common import moment, print_json
from fcil_aggregator.helper import server
from fcil_aggregator.helper.store import HelperStore
from fcil_aggregator.helper.terms import FleetTerms
from fcil_aggregator.helper.unmasking import BatchRules
from fcil_proto import limits
from fcil_proto.commands.display import print_table, printable
from fcil_proto.errors import InputError

_MOST_CODES = 1_000_000


def serve(arguments: Namespace) -> None:
    if arguments.state is None:
        raise InputError("Give --state DIR, the helper's own folder.")
    given = {"views": arguments.batch_views, "devices": arguments.batch_devices}
    rules = BatchRules(**{key: value for key, value in given.items() if value})
    if rules.views > limits.GROUP_VIEWS or rules.devices > limits.BATCH_PIECES:
        raise InputError(
            f"A batch holds at most {limits.GROUP_VIEWS} views, from {limits.BATCH_PIECES} devices."
        )
    server.run(arguments.state, arguments.listen, rules)


def pair(arguments: Namespace) -> None:
    with contextlib.closing(HelperStore(arguments.state)) as store:
        print(store.pair(arguments.address))


def invite(arguments: Namespace) -> None:
    if arguments.count > _MOST_CODES:
        raise InputError(f"Ask for at most {_MOST_CODES} codes at a time.")
    with contextlib.closing(HelperStore(arguments.state)) as store:
        print(*store.invite(printable(arguments.name), arguments.count), sep="\n")


def devices(arguments: Namespace) -> None:
    with contextlib.closing(HelperStore(arguments.state)) as store:
        found = store.devices()
    if arguments.json:
        print_json([device._asdict() for device in found])
    else:
        rows = [(d.id, d.name, moment(d.invited), "revoked" if d.revoked else "") for d in found]
        print_table(["Device", "Name", "Invited", "State"], rows)


def revoke(arguments: Namespace) -> None:
    with contextlib.closing(HelperStore(arguments.state)) as store:
        print(f"Revoked {store.revoke(arguments.device).id}. Its waiting pieces enter no batch.")


def terms(arguments: Namespace) -> None:
    with contextlib.closing(HelperStore(arguments.state)) as store:
        served, asked = store.terms()
    if served is None:
        print("No fleet has paired yet. The first that does sets the terms.")
        return
    print(f"It serves {_described(served)}.")
    if asked:
        print(f"It has been asked to serve {_described(asked)}. Such pieces wait. To agree:")
        print(f"  aggregator helper approve {asked.id} --state {shlex.quote(str(arguments.state))}")


def approve(arguments: Namespace) -> None:
    with contextlib.closing(HelperStore(arguments.state)) as store:
        print(f"It now serves {_described(store.approve(arguments.terms))}.")


def _described(served: FleetTerms) -> str:
    fleet = f"fleet {served.fleet.hex()}" if served.fleet else "a fleet"
    epsilon = "no ε" if served.epsilon is None else f"ε = {served.epsilon:g}"
    spaces = printable(", ".join(served.spaces)) or "none yet"
    return f"{fleet}, with {epsilon} and these extractors: {spaces}"
