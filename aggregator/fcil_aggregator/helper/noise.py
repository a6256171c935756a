"""The noise of differential privacy. OpenDP draws it, and accounts for it."""

import functools
from typing import Any

import numpy as np

from fcil_proto.errors import MissingExtraError
from fcil_proto.masking.pieces import DELTA, UNITS, Layout, Words

SENSITIVITY = UNITS[4]
"""A whitened view in fixed point is no longer than this, so it moves a sum no further."""
_DEVIATIONS = 0.1 * SENSITIVITY, 100.0 * SENSITIVITY
"""The bounds of the search for a deviation, which cover every ε that `limits` allows."""


def _opendp() -> Any:
    """Import and return OpenDP, which only a fleet with an ε needs."""
    try:
        import opendp.combinators
        import opendp.domains
        import opendp.measurements
        import opendp.metrics
        import opendp.mod
    except ModuleNotFoundError:
        raise MissingExtraError("opendp", "helper") from None
    opendp.mod.enable_features("contrib")
    return opendp


def mechanism(deviation: float) -> Any:
    """Return the discrete Gaussian on whole numbers. Its `map` takes a sensitivity to (ε, δ)."""
    dp = _opendp()
    sums = dp.domains.vector_domain(dp.domains.atom_domain(T="i64"))
    gaussian = dp.measurements.make_gaussian(sums, dp.metrics.l2_distance(T="i64"), deviation)
    return dp.combinators.make_fix_delta(dp.combinators.make_zCDP_to_approxDP(gaussian), DELTA)


@functools.lru_cache(maxsize=64)
def deviation_for(epsilon: float) -> float:
    """Return the least deviation, in fixed point, at which OpenDP shows one sum (ε, δ)-private."""
    search = _opendp().mod.binary_search_param
    return float(search(mechanism, SENSITIVITY, (epsilon, DELTA), bounds=_DEVIATIONS, T=float))


def draw(layout: Layout) -> Words:
    """Draw one batch's noise. Noise on whole numbers does not depend on the sum it is added to."""
    assert layout.epsilon is not None
    noise = mechanism(deviation_for(layout.epsilon))([0] * layout.words)
    return np.array(noise, layout.zeros().dtype)
