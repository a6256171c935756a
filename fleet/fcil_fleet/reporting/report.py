"""What `--out` receives: results.json, CSV files, and one page that holds all of it."""

from pathlib import Path

import msgspec

from fcil_fleet.reporting.page import render_page
from fcil_fleet.reporting.spreadsheets import csv_files
from fcil_fleet.simulation.results import SimulationResult, spread
from fcil_proto.files import write_atomically


def write_report(runs: list[SimulationResult], folder: Path) -> None:
    """Write results.json, the CSV files and report.html into `folder`.

    The top level of results.json is the first run. With several, `runs` has them all.
    """
    content = msgspec.to_builtins(runs[0]) | {"summary": spread(runs)}
    if len(runs) > 1:
        content["runs"] = runs
    write_atomically(folder / "results.json", msgspec.json.encode(content) + b"\n")
    tables = csv_files(runs)
    for name, table in tables.items():
        write_atomically(folder / name, table)
    write_atomically(folder / "report.html", render_page(runs, tables).encode())
