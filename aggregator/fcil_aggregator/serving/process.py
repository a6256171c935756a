"""`aggregator serve` as a process: its log, its limits and its signals."""

import asyncio
import gc
import logging
import shlex
import signal
from pathlib import Path

from fcil_aggregator.serving.server import Aggregator, serving
from fcil_aggregator.settings import Settings
from fcil_aggregator.tasks import log
from fcil_proto.files import raise_descriptor_limit
from fcil_proto.joincode import host_and_port, is_loopback
from fcil_proto.sockets.link import shrink_tls_buffers
from fcil_proto.vectors import vector_name

_OTHER_DESCRIPTORS = 64
"""The file descriptors for the store, the status page and the log."""


def serve(state: Path, settings: Settings, prototypes: Path | None, *, verbose: bool) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    log.setLevel(logging.DEBUG if verbose else logging.INFO)
    max_links = raise_descriptor_limit() - _OTHER_DESCRIPTORS
    shrink_tls_buffers()
    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        runner.run(_serve(state, settings, prototypes, max_links))


async def _serve(state: Path, settings: Settings, prototypes: Path | None, max_links: int) -> None:
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop.set))
    async with serving(state, settings, prototypes, max_links=max_links) as aggregator:
        # With thousands of links a full collection takes long, so it is made rare.
        gc.freeze()
        gc.set_threshold(10_000, 3, 100)
        print(_next_steps(aggregator, state), flush=True)
        await stop.wait()
    log.info("Stopped.")


def _next_steps(aggregator: Aggregator, state: Path) -> str:
    snapshot, where = aggregator.live.current, f"--state {shlex.quote(str(state))}"
    teaching = "fcil-edge learn FOLDER --state DEVICE_DIR --join CODE"
    if snapshot.plan.extractor and (name := vector_name(snapshot.plan.extractor.space)):
        teaching = f"Device(DEVICE_DIR, CODE, space={name!r}).learn_features(rows, labels)"
    lines = [
        f"Serving a {snapshot.row.method} fleet on {aggregator.address}.",
        f"  Make a join code:  aggregator invite {where}",
        f"  Teach a device:    {teaching}",
        f"  Watch the fleet:   aggregator status {where}   (or `aggregator page`)",
        f"  Health, metrics:   {aggregator.monitor.url}/healthz and /metrics",
    ]
    if snapshot.plan.masking:
        lines.append("It is masked, so each device also needs a code from the helper's operator.")
    if snapshot.plan.extractor is None:
        lines.append(
            f"It has no extractor yet. Give it one: aggregator upgrade {where} --extractor FILE"
        )
    if is_loopback(host_and_port(aggregator.address)[0]):
        lines.append("Only this machine can reach it. For others, add --listen 0.0.0.0:8765.")
    return "\n".join(lines)
