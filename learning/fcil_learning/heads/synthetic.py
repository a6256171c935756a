"""Made-up heads, for measuring time and bytes where there is no data."""

import numpy as np

from fcil_proto.arrays import Array
from fcil_proto.head import Head, class_entry, digest, transform
from fcil_proto.messages import Model, Weights


def made_up_head(rng: np.random.Generator, classes: int, features: int) -> Head:
    rows = transform(rng.normal(size=(classes, features)), "sqrt-l2")
    entries = tuple(class_entry(n, str(n), 500, Array.of(row, 8)) for n, row in enumerate(rows))
    weights, bias = Weights(Array.of(rows, 4)), Array.of(np.zeros(classes))
    return Head(Model("", "sqrt-l2", entries, digest(weights), weights, bias, 1, 0.25))
