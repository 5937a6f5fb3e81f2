"""Match the columns of two time-aligned signals, such as joint commands and joint positions.

Signals are [rows, columns]. Each column of `references` is matched to one of `candidates`.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from chronos_policy_ros.array_types import Floats


class ColumnAssignment(NamedTuple):
    indices: list[int]
    """The candidate column of each reference column."""
    max_cost: float
    swap_margin: float
    """The smallest increase of the total cost that exchanging two indices would cause."""


def compute_correlations(first: Floats, second: Floats) -> Floats:
    """Return the [first, second] column correlations over the finite rows; 0 if one is constant."""
    finite = np.isfinite(first).all(axis=1) & np.isfinite(second).all(axis=1)
    if not finite.any():
        return np.zeros((first.shape[1], second.shape[1]))
    first, second = (signal[finite] - signal[finite].mean(axis=0) for signal in (first, second))
    norms = np.outer(np.linalg.norm(first, axis=0), np.linalg.norm(second, axis=0))
    correlations: Floats = first.T @ second / np.maximum(norms, 1e-9)
    return correlations


def match_by_distance(
    references: Floats, candidates: Floats, compute_cost: Callable[[Floats], Floats]
) -> ColumnAssignment:
    """Minimize `compute_cost`, which reduces [rows, columns] differences to a cost per column."""
    costs = np.array([compute_cost(candidates - column[:, None]) for column in references.T])
    return _assign_columns(costs, identity_bias=1e-6)


def match_by_correlation(references: Floats, candidates: Floats) -> ColumnAssignment:
    """Maximize the absolute correlation, which ignores each column's sign, unit and offset."""
    costs = -np.abs(compute_correlations(references, candidates))
    return _assign_columns(costs, identity_bias=0.01)


def match_contiguous_columns(scores: Floats, offsets: Iterable[int]) -> int:
    """Return the offset at which all references, in order, have the highest mean score.

    `scores` is [references, candidates]. Near ties, as for a stationary arm, go to the lowest.
    """
    return max(offsets, key=lambda offset: np.diagonal(scores, offset).mean() - 0.005 * offset)


def _assign_columns(costs: Floats, identity_bias: float) -> ColumnAssignment:
    """`identity_bias` keeps the index of columns that the costs do not distinguish."""
    rows, indices = linear_sum_assignment(costs - identity_bias * np.eye(*costs.shape))
    assigned = costs[rows, indices]
    increases = costs[:, indices] + costs[:, indices].T - assigned - assigned[:, None]
    np.fill_diagonal(increases, np.inf)
    return ColumnAssignment(indices.tolist(), float(assigned.max()), float(increases.min()))
