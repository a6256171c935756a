"""An aggregator inside this process, with its operator, and a helper for it."""

import contextlib
from pathlib import Path
from typing import Any

from fcil_aggregator.admin import status
from fcil_aggregator.admin.operator import Operator
from fcil_aggregator.helper.server import helping
from fcil_aggregator.helper.store import HelperStore
from fcil_aggregator.helper.unmasking import BatchRules
from fcil_aggregator.serving.server import serving
from fcil_aggregator.settings import make_settings
from fcil_fleet.testing.loop_thread import LoopThread
from fcil_proto.errors import InputError
from fcil_proto.joincode import host_and_port


class InProcessAggregator:
    def __init__(self, state: Path, settings: dict[str, Any]) -> None:
        self.state = state
        self._settings = make_settings({"listen": "127.0.0.1:0"} | settings)
        self._loop = LoopThread("fcil-aggregator")
        self._stack = contextlib.AsyncExitStack()
        try:
            self.start()
            self.operator = Operator(state)
        except BaseException:
            self.stop()
            self._loop.close()
            raise

    def start(self) -> None:
        self.aggregator = self._loop.run(
            self._stack.enter_async_context(serving(self.state, self._settings))
        )
        self.target = host_and_port(self.aggregator.address)
        self.is_serving = True

    def stop(self) -> None:
        self.is_serving = False
        self._loop.run(self._stack.aclose())

    def settle(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for the head that an operator's command has called for.

        Raises MethodError if the method fails to build it.
        """

        async def wake() -> None:
            self.aggregator.wake.set()

        if self.is_serving:
            self._loop.run(wake())
            self.operator.await_head(timeout, self.aggregator.raise_method_failure)

    def status(self) -> status.FleetStatus:
        with self.operator.database.snapshot() as db:
            return status.read(db)

    def revoked_names(self) -> set[str]:
        with self.operator.database.snapshot() as db:
            return {device.name for device in status.devices(db) if device.revoked}

    def close(self) -> None:
        self.stop()
        self.operator.close()
        self._loop.close()


def is_masked(privacy: str | None, epsilon: float | None) -> bool:
    """Return whether a fleet with this `privacy` and `epsilon` is masked.

    An ε needs masked sums, so it makes them the default. Raises `InputError` for an unknown
    `privacy`, or for "floor" with an ε.
    """
    if privacy not in (None, "floor", "masked"):
        raise InputError(f'`privacy` is "floor" or "masked", not {privacy!r}.')
    if privacy == "floor" and epsilon is not None:
        raise InputError("The helper adds the noise, so an ε needs masked privacy.")
    return privacy == "masked" or epsilon is not None


class InProcessHelper:
    """A helper inside this process, which comes back on its port after a restart.

    `store` gives out codes.

    It approves a change of the fleet's terms by itself, unless it starts with `approves_all` off.
    """

    approves_all = True

    def __init__(self, state: Path, rules: BatchRules | None = None) -> None:
        self.state, self._rules, self._address = state, rules or BatchRules(), "127.0.0.1:0"
        self._loop = LoopThread("fcil-helper")
        self._stack = contextlib.AsyncExitStack()
        try:
            self.start()
        except BaseException:
            self._loop.close()
            raise
        self.store = HelperStore(state)

    def start(self) -> None:
        server = helping(self.state, self._address, self._rules, approves_all=self.approves_all)
        self._address = self._loop.run(self._stack.enter_async_context(server))

    def stop(self) -> None:
        self._loop.run(self._stack.aclose())

    def settings(self, epsilon: float | None = None, public: Path | None = None) -> dict[str, Any]:
        """Return the settings of an aggregator that uses this helper."""
        return {"helper": self.store.pair(), "epsilon": epsilon, "public": public and str(public)}

    def close(self) -> None:
        self.stop()
        self.store.close()
        self._loop.close()
