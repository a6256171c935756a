"""`fcil-edge serve`: its options. The service itself is in `fcil_edge.service`."""

import argparse
from pathlib import Path

from fcil_edge.cli import privacy_options
from fcil_edge.inference.providers import PROVIDERS
from fcil_proto.commands.running import CommandParser, positive

_SUMMARY = "serve this device over HTTP, with a page that teaches it from a camera"
_DEVICE_OPTIONS = "extractor", "address", "name", "threads", "provider", "floor", "rounds", "pace"


def add_command(commands: "argparse._SubParsersAction[CommandParser]") -> None:
    parser = commands.add_parser("serve", help=_SUMMARY, description=_SUMMARY)
    parser.set_defaults(run=_serve)
    add = parser.add_argument
    add("--state", type=Path, required=True, metavar="DIR", help="the state folder")
    add(
        "--listen",
        default="127.0.0.1:8770",
        metavar="HOST:PORT",
        help="anywhere but loopback, it serves TLS only (default: %(default)s)",
    )
    add(
        "--allow-host",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="names or addresses by which clients reach it",
    )
    add(
        "--tls-cert",
        type=Path,
        metavar="FILE",
        help="your own certificate (default: it signs a certificate itself)",
    )
    add("--tls-key", type=Path, metavar="FILE", help="the key of --tls-cert")
    add = parser.add_argument_group("the device").add_argument
    add("--join", metavar="CODE", help="needed the first time; or set FCIL_JOIN")
    add("--extractor", type=Path, metavar="FILE", help="instead of a download, or with no fleet")
    add("--space", metavar="NAME", help="for a fleet of plain vectors: the name of their embedding")
    add("--address", metavar="HOST:PORT", help="the aggregator's new address")
    add("--name", default="", help="what the operator and the page call this device")
    add("--threads", type=positive, default=1, metavar="N", help="for inference (default: 1)")
    add(
        "--provider",
        choices=PROVIDERS,
        default="cpu",
        help="what runs the extractor (default: cpu)",
    )
    add("--floor", type=positive, default=5, metavar="N", help="least views in a group (5)")
    add("--no-rounds", action="store_false", dest="rounds", help="share no updates or scores")
    add("--pace", type=float, default=10, metavar="SECONDS", help="between new heads (10)")
    privacy_options.add_to(parser)


def _serve(arguments: argparse.Namespace) -> None:
    import logging

    from fcil_edge.device import Device
    from fcil_edge.service.process import serve
    from fcil_edge.service.server import ServiceSettings

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    settings = ServiceSettings(
        listen=arguments.listen,
        hosts=arguments.allow_host,
        tls_cert=arguments.tls_cert,
        tls_key=arguments.tls_key,
    )
    options = {key: getattr(arguments, key) for key in (*_DEVICE_OPTIONS, *privacy_options.NAMES)}
    with Device(arguments.state, arguments.join, space=arguments.space, **options) as device:
        serve(device, arguments.state, settings)
