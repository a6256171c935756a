"""Symmetric matrices, such as covariances, and dividing by them in float32.

numpy's own solver works in float64, at twice the time and memory, and keeps no factors.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from fcil_proto.arrays import Floats

Divider: TypeAlias = Callable[[Floats], Floats]
"""A function that divides by a matrix: rows [N, D] -> rows @ inverse(matrix)."""

_BLOCK = 128
_LOW_RANK_SHARE = 0.5
"""With more rows than this share of the features, the whole matrix is the cheaper form."""


@dataclass(frozen=True)
class Symmetric:
    """A symmetric matrix, kept as scale * dense + rows' diag(weights) rows.

    `dense` is [D, D] or None, and `rows` is [K, D].

    A few groups give a matrix of low rank, which is never formed.
    """

    rows: Floats
    weights: Floats
    dense: Floats | None = None
    scale: float = 1.0

    @classmethod
    def of_rows(cls, rows: Floats) -> "Symmetric":
        """Return the matrix `rows.T @ rows`, for `rows` [K, D]."""
        return cls(rows, np.ones(len(rows), np.float32))

    @classmethod
    def of_dense(cls, dense: Floats, scale: float = 1.0) -> "Symmetric":
        return cls(np.zeros((0, len(dense)), np.float32), np.zeros(0, np.float32), dense, scale)

    def times(self, factor: float) -> "Symmetric":
        return replace(self, weights=self.weights * np.float32(factor), scale=self.scale * factor)

    def plus(self, rows: Floats, weight: float) -> "Symmetric":
        """Return this matrix plus `weight * rows.T @ rows`. The weight may be negative."""
        weights = np.concatenate([self.weights, np.full(len(rows), weight, np.float32)])
        return replace(self, rows=np.vstack([self.rows, rows], dtype=np.float32), weights=weights)

    def diagonal(self) -> Floats:
        values: Floats = np.einsum("k,kd,kd->d", self.weights, self.rows, self.rows)
        if self.dense is not None:
            values += self.scale * self.dense.diagonal()
        return values

    def quadratic(self, vectors: Floats) -> float:
        """Return the sum of v' M v over the rows v of `vectors`, where M is this matrix."""
        total = float(np.square(vectors @ self.rows.T).sum(axis=0) @ self.weights)
        if self.dense is not None:
            total += self.scale * float(np.vdot(vectors @ self.dense, vectors))
        return total

    def matrix(self) -> Floats:
        """Return the whole matrix [D, D] as a new array."""
        features = self.rows.shape[1]
        whole = np.zeros((features, features), np.float32)
        if self.dense is not None:
            np.multiply(self.dense, self.scale, out=whole, casting="same_kind")
        for weight in np.unique(self.weights):
            add_products(whole, self.rows[self.weights == weight], weight)
        return whole

    def divider(self, ridge: Floats) -> Divider:
        """Return a function that divides by this matrix plus a positive diagonal, `ridge` [D]."""
        if self.dense is None and is_low_rank(*self.rows.shape):
            return _woodbury(self.rows, self.weights, ridge)
        whole = self.matrix()
        whole[np.diag_indices_from(whole)] += ridge
        return _factorised(whole)


def add_products(matrix: Floats, rows: Floats, weight: float) -> None:
    """Add weight * rows' rows to a symmetric `matrix` [D, D], with no second one in memory."""
    for start in range(0, len(matrix), _BLOCK):
        end = start + _BLOCK
        strip = rows[:, start:end].T @ rows[:, :end]
        strip *= weight
        matrix[start:end, :end] += strip
        matrix[:start, start:end] += strip[:, :start].T


def is_low_rank(rows: int, features: int) -> bool:
    return rows <= _LOW_RANK_SHARE * features


def _woodbury(rows: Floats, weights: Floats, ridge: Floats) -> Divider:
    """Return a divider that uses the Woodbury identity, which needs a matrix of only [K, K]."""
    deviations = np.sqrt(ridge, dtype=np.float32)
    # Rows that are added come first, so no block is singular on the way to the whole.
    order = np.argsort(weights < 0, kind="stable")
    whitened = rows[order]
    whitened *= np.sqrt(np.abs(weights[order, None]))
    whitened /= deviations
    inner = whitened @ whitened.T
    inner[np.diag_indices_from(inner)] += np.where(weights[order] < 0, -1, 1)
    divide_inner = _factorised(inner)

    def divide(given: Floats) -> Floats:
        scaled = given / deviations
        quotient: Floats = (scaled - divide_inner(scaled @ whitened.T) @ whitened) / deviations
        return quotient

    return divide


def _factorised(matrix: Floats) -> Divider:
    """Return a divider by `matrix`, which is factorised in place as block LDL'.

    L goes below the diagonal, and each block of D is kept inverted.
    """
    blocks = [slice(start, start + _BLOCK) for start in range(0, len(matrix), _BLOCK)]
    inverses: list[Floats] = []
    for index, block in enumerate(blocks):
        below = slice(block.stop, None)
        inverses.append(np.linalg.inv(matrix[block, block]))
        column = matrix[below, block].copy()
        matrix[below, block] = column @ inverses[-1]
        for later in blocks[index + 1 :]:
            own = column[later.start - block.stop : later.stop - block.stop]
            matrix[later.start :, later] -= matrix[later.start :, block] @ own.T

    def divide(given: Floats) -> Floats:
        rows = given.astype(np.float32)
        for block in blocks:
            rows[:, block] -= rows[:, : block.start] @ matrix[block, : block.start].T
        for block, inverse in zip(reversed(blocks), reversed(inverses), strict=True):
            later = rows[:, block.stop :] @ matrix[block.stop :, block]
            rows[:, block] = rows[:, block] @ inverse - later
        return rows

    return divide
