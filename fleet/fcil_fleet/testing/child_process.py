"""The two servers as child processes, which can be killed and started again on their ports."""

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any, Self

from fcil_proto.errors import StateError


class _ServerProcess:
    """A server in a child process. Its log is `state` with the suffix .log."""

    def __init__(self, state: Path) -> None:
        self.state, self.log = state, state.with_suffix(".log")

    def _launch(self, arguments: list[str], banner_pattern: str) -> tuple[str, ...]:
        """Start the server, and return the pattern's groups once the server has printed it."""
        program = ["-c", "from fcil_aggregator.cli import main; main()"]
        command = [sys.executable, *program, *arguments, "--state", str(self.state)]
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
        assert self.process.stdout is not None
        banner = ""
        for line in self.process.stdout:
            banner += line
            if found := re.search(banner_pattern, banner, re.DOTALL):
                return found.groups()
        self.kill()
        raise StateError(f"The server did not start. {self.log.read_text()[-1000:]}")

    def kill(self) -> None:
        self.process.kill()
        self.process.communicate()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.process.returncode is None:
            self.kill()


class AggregatorProcess(_ServerProcess):
    """`aggregator serve` in a child process, on the state folder `state`.

    `settings` go into a TOML file.

    Raises StateError if the server does not start.
    """

    def __init__(self, state: Path, **settings: Any) -> None:
        super().__init__(state)
        self._settings = {"listen": "127.0.0.1:0"} | settings
        self.start()

    def start(self) -> None:
        config = self.state.with_suffix(".toml")
        given = {key: value for key, value in self._settings.items() if value is not None}
        lines = (f"{key} = {json.dumps(value, default=str)}\n" for key, value in given.items())
        config.write_text("".join(lines))
        self.address, self.monitor = self._launch(
            ["serve", "--config", str(config)], r"fleet on (\S+)\..*(http://\S+)/healthz"
        )
        self._settings["listen"] = self.address


class HelperProcess(_ServerProcess):
    """`aggregator helper` in a child process, on the state folder `state`.

    Raises StateError if the server does not start.
    """

    def __init__(self, state: Path) -> None:
        super().__init__(state)
        self.address = "127.0.0.1:0"
        self.start()

    def start(self) -> None:
        (self.address,) = self._launch(["helper", "--listen", self.address], r"Helping on (\S+)\.")
