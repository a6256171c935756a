"""`fcil-edge serve` as a process: what it prints, and when it stops."""

import asyncio
import shlex
import sys
from pathlib import Path

from fcil_edge.device import Device
from fcil_edge.inference.heap import keep_no_large_blocks
from fcil_edge.service.credentials import TOKEN_FILE
from fcil_edge.service.server import Service, ServiceSettings, serving, stop_signal
from fcil_proto.files import raise_descriptor_limit

_NO_FLEET = (
    "It has joined no fleet. To share what it learns, add --join CODE. To learn alone, it needs "
    "--extractor FILE the first time."
)


def serve(device: Device, state: Path, settings: ServiceSettings) -> None:
    """Serve the device until Ctrl-C or SIGTERM."""

    async def until_stopped() -> None:
        stop = stop_signal()
        async with serving(device, state, settings) as service:
            print(_next_steps(service, state), flush=True)
            if not device.has_fleet:
                print(_NO_FLEET, flush=True)
            await stop.wait()

    raise_descriptor_limit()
    keep_no_large_blocks()
    asyncio.run(until_stopped())


def _next_steps(service: Service, state: Path) -> str:
    """Return the text that tells the user how to reach the service.

    Output often ends in a log, so the text never has the token, and has a link only on a terminal.
    """
    page = service.page_link() if sys.stdout.isatty() else f"{service.url}/"
    read_token = f"cat {shlex.quote(str(state / TOKEN_FILE))}"
    trust = f"--cacert {shlex.quote(str(service.certificate))} " if service.certificate else ""
    header = f'-H "Authorization: Bearer $({read_token})"'
    return "\n".join(
        [
            f"Serving this device on {service.url}",
            f"  Teach from a camera:  open {page} in a browser",
            f"  Its token:            {read_token}",
            f"  Call the API:         curl {trust}{header} {service.url}/v1/status",
            f"  Describe the API:     {service.url}/openapi.json",
        ]
    )
