"""`fcil-fleet demo`: a fleet of two devices, each with its camera page."""

import argparse
import contextlib
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from fcil_proto.commands.running import positive

if TYPE_CHECKING:
    from fcil_fleet.testing.fleet import Fleet

_NAMES = "Device A", "Device B"
_SETTINGS = {"task_quiet": 0.5, "task_spacing": 1.0}
"""Settings for a new head about every second while someone records, so the other tab keeps up."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--extractor",
        type=Path,
        metavar="FILE",
        help="from fcil-export (default: export ResNet-18)",
    )
    add("--floor", type=positive, default=5, metavar="N", help="least views in a group (5)")
    add("--no-browser", action="store_true", help="print the links, but do not open them")


def run(arguments: argparse.Namespace) -> None:
    import asyncio

    # Before the export, so that a missing extra is reported at once.
    import fcil_edge.service.server  # noqa: F401
    from fcil_fleet.testing.fleet import Fleet

    extractor = arguments.extractor or _default_extractor()
    with Fleet(0, extractor=extractor, settings=_SETTINGS, floor=arguments.floor) as fleet:
        for name in _NAMES:
            fleet.add_device(name=name)
        asyncio.run(_serve(fleet, open_tabs=not arguments.no_browser and _is_at_a_screen()))


def _default_extractor() -> Path:
    """Return the default extractor's file, exporting it the first time.

    It is in float32, since int8 needs images from the camera to be calibrated on.
    """
    from importlib.metadata import version

    from fcil_fleet.simulation.cache import cache_folder

    file = cache_folder() / f"resnet18-float32-{version('fcil')}.onnx"
    if not file.exists():
        print("Exporting the default extractor; this happens once.", file=sys.stderr)
        from fcil_export.export import export_extractor

        file.parent.mkdir(parents=True, exist_ok=True)
        export_extractor(file)
    return file


async def _serve(fleet: "Fleet", *, open_tabs: bool) -> None:
    from fcil_edge.service.server import ServiceSettings, serving, stop_signal

    stop = stop_signal()
    async with contextlib.AsyncExitStack() as stack:
        services = {}
        for index, name in enumerate(_NAMES):
            service = serving(fleet[index], fleet.device_state(index), ServiceSettings())
            services[name] = await stack.enter_async_context(service)
        links = {name: service.page_link() for name, service in services.items()}
        print(_next_steps(links, fleet.operator.page()), flush=True)
        if open_tabs:
            _open_tabs([service.page_link() for service in services.values()])
        await stop.wait()


def _next_steps(links: dict[str, str], status_page: str) -> str:
    return "\n".join(
        [
            "A fleet of two devices is running on this machine. Each link opens one tab:",
            *(f"  {name}:   {link}" for name, link in links.items()),
            f"  The fleet:  {status_page}",
            "Teach a class in one tab, then show the same thing to the other.",
            "Ctrl-C stops the fleet, and deletes all that it learned.",
        ]
    )


def _is_at_a_screen() -> bool:
    """Return whether the command runs in a terminal on a desktop.

    With no desktop, `webbrowser` would start a text browser in this terminal.
    """
    has_display = bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))
    return sys.stdout.isatty() and (has_display or sys.platform in ("darwin", "win32"))


def _open_tabs(links: list[str]) -> None:
    import threading
    import webbrowser

    def open_all() -> None:
        for link in links:
            webbrowser.open_new_tab(link)

    # Some browsers' commands return only when their window is closed.
    threading.Thread(target=open_all, name="fcil-browser", daemon=True).start()
