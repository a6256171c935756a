"""The speed of several ways to embed the same images."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fcil_edge.inference.runtime import Features

Embed = Callable[[Sequence[Any]], Features]


def speeds(rivals: Mapping[str, Embed], images: Sequence[Any], turns: int) -> dict[str, float]:
    """Return each rival's images per CPU-second, at best.

    Rivals take turns, so that all meet the same noise.
    """
    best = dict.fromkeys(rivals, 0.0)
    for _ in range(turns):
        for name, embed in rivals.items():
            started = time.process_time()
            embed(images)
            # Windows counts CPU time in steps of 16 ms, so a quick turn may count as none.
            seconds = max(time.process_time() - started, 1e-3)
            best[name] = max(best[name], len(images) / seconds)
    return best
