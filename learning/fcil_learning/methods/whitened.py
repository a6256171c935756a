"""The head of a fleet with differential privacy: the nearest class by cosine, after whitening."""

import numpy as np

from fcil_learning.heads.packing import Packer
from fcil_learning.masking.whitening import PublicImages
from fcil_learning.methods.base import Building, Job, Method, Outcome

_CAUTION = 0.35
"""The factor on the logits, since a class varies more in its own direction than public images do.

Set for the least calibration error, on a validation split, by the `accuracy` section of
benchmarks/privacy.py.
"""
_LEAST_VARIANCE = 0.1
"""A direction's least variance, as a share of the mean. Few public images leave some with none."""


class WhitenedPrototypes(Method):
    """The method of a fleet with an ε, which takes its covariance from the public images.

    The scatter of noisy sums says nothing of the covariance.

    Noise makes a class's mean longer, which a cosine ignores and a discriminant's bias would not.
    """

    uses_scatter = False

    def __init__(self, public: PublicImages) -> None:
        self._public = public

    def build(self, job: Job) -> Building:
        public, known = self._public, job.statistics
        centre, scale = (job.scaling.centre, job.scaling.scale) if job.scaling else (0, 1)
        means = public.whitener.project(known.means * scale + centre)
        lengths = np.maximum(np.linalg.norm(means, axis=1), 1e-12)
        directions = means / lengths[:, None]
        # A discriminant's temperature: a class's distance from the centre over the variance there.
        variances = np.maximum(public.variances, _LEAST_VARIANCE * public.variances.mean())
        temperature = _CAUTION * np.median(lengths / np.maximum(directions**2 @ variances, 1e-12))
        weights = temperature * directions @ public.whitener.matrix / public.scale
        bias = weights @ (centre - public.centre)
        spreads = np.maximum(public.spread, 1e-4 * public.scale**2 * public.variances.mean())
        spreads = spreads / scale**2
        packer = Packer(known, job.space, job.transform, 4, float(spreads.sum()), job.previous)
        return Outcome(packer.quantised(weights * scale, bias, np.sqrt(spreads)))
        yield  # It asks for no round, but a build is a generator all the same.
