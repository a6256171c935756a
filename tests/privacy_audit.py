"""An empirical audit of the noise: can a planted view be told from many of the helper's answers?

The auditor knows every other view, and the planted one. Sums go through the device's whitening and
fixed point, its masks and seals, and the helper's own code. benchmarks/privacy.py uses this too.
"""

import secrets
from contextlib import closing
from typing import NamedTuple

import msgspec
import numpy as np
from scipy import optimize, stats

from fcil_aggregator.helper.store import HelperStore
from fcil_aggregator.helper.unmasking import BatchRules, Unmasker
from fcil_learning.masking.whitening import PublicImages, digest_of
from fcil_proto.head import transform
from fcil_proto.masking.codes import DeviceCode, owner_of
from fcil_proto.masking.pieces import DELTA, Label, Layout, to_words
from fcil_proto.masking.requests import Unmask
from fcil_proto.masking.seals import Opened, mask_of, seal

FEATURES = 8


class Bounds(NamedTuple):
    """Lower bounds on ε. The first assumes nothing; the second, that the noise is Gaussian."""

    plain: float
    gaussian: float


def audit(folder, epsilon, sums, confidence=0.95):
    """From `sums` noisy sums with the planted view, and as many with zeros in its place."""
    features = transform(np.random.default_rng(0).gamma(2, size=(212, FEATURES)), "sqrt-l2")
    public = PublicImages.measure(features[12:].astype(np.float32), "sqrt-l2", epsilon)
    layout = Layout("audit", None, FEATURES, 4, epsilon, digest_of(public.whitening))
    views = to_words(public.whitener(features[:12]), 4)
    planted, absent = views[0].astype(float), np.vstack([0 * views[:1], views[1:]])
    with closing(HelperStore(folder, create=True)) as store:
        helper = Unmasker(store, BatchRules())
        codes = list(map(DeviceCode.parse, store.invite(count=3)))
        scores = [
            [(noisy_sum(helper, codes, layout, own) - absent.sum(0)) @ planted for _ in range(sums)]
            for own in (views, absent)
        ]
    return lower_bounds(*np.array(scores) / (planted @ planted), confidence)


def noisy_sum(helper, codes, layout, views):
    seals, total = [], layout.zeros()
    for code, own in zip(codes, np.split(views, len(codes)), strict=True):
        seed, label = secrets.token_bytes(32), Label("a", layout, 4, 5, owner_of(code.secret))
        seals.append(seal(msgspec.msgpack.encode(label), Opened(seed, code.secret), code.key))
        total += own.sum(axis=0, dtype=total.dtype) + mask_of(seed, layout)
    (masks,) = helper.answer(Unmask((tuple(seals),))).batches
    return total - layout.read(masks.words)


def lower_bounds(present, absent, confidence):
    """Scores are 1 and 0 but for noise. The threshold is fixed beforehand, halfway."""
    missed, false_alarms = (
        stats.binomtest(int(errors.sum()), len(errors)).proportion_ci(confidence).high
        for errors in (present < 0.5, absent >= 0.5)
    )
    plain = np.log(max(1 - missed - DELTA, 1e-9) / false_alarms)
    distance = stats.norm.isf(missed) + stats.norm.isf(false_alarms)
    return Bounds(max(float(plain), 0), gaussian_epsilon(distance))


def gaussian_epsilon(distance):
    """Of two Gaussians that are this many deviations apart (Balle and Wang, 2018, Theorem 8)."""

    def excess(epsilon):
        near, far = (sign * distance / 2 - epsilon / distance for sign in (1, -1))
        return stats.norm.cdf(near) - np.exp(epsilon + stats.norm.logcdf(far)) - DELTA

    return float(optimize.brentq(excess, 0, 500)) if distance > 0 and excess(0) > 0 else 0.0
