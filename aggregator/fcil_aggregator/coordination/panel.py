"""Whom a round asks. The caller supplies the time and the random numbers."""

import math

import numpy as np

from fcil_aggregator.store.presence import Volunteer, is_excluded


class Panel:
    """The devices of one task's rounds. One that gives no update is not asked again.

    If `is_essential`, devices that often miss rounds are asked when there is nobody else.
    """

    def __init__(self, rng: np.random.Generator, most: int, *, is_essential: bool) -> None:
        self._rng, self._most, self._is_essential = rng, most, is_essential
        self._silent: set[str] = set()
        self.members: list[Volunteer] = []

    def draw(
        self, offered: list[Volunteer], fraction: float, least: int, now: float
    ) -> list[Volunteer]:
        """Return a sample of the volunteers."""
        pool = [volunteer for volunteer in offered if volunteer.device not in self._silent]
        reliable = [item for item in pool if not is_excluded(item.missed, item.missed_at, now)]
        if reliable or not self._is_essential:
            pool = reliable
        if not pool:
            return []
        count = min(max(least, math.ceil(fraction * len(pool) - 1e-9)), self._most)
        self.members = [pool[index] for index in self._rng.permutation(len(pool))[:count]]
        return self.members

    def gave_nothing(self, device: str) -> None:
        self._silent.add(device)
