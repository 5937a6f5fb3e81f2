"""Arithmetic on short lists of floats, for the code that runs on every tick.

With so few elements, a NumPy call costs several times as much as these.
"""

from operator import mul, sub

Vector = list[float]


def subtract_vectors(end: Vector, start: Vector) -> Vector:
    return list(map(sub, end, start))


def scale_vector(vector: Vector, factor: float) -> Vector:
    return [factor * component for component in vector]


def add_scaled(base: Vector, vector: Vector, factor: float) -> Vector:
    """Return `base` + `factor` * `vector`."""
    return [component + factor * vector[index] for index, component in enumerate(base)]


def compute_dot(first: Vector, second: Vector) -> float:
    return sum(map(mul, first, second), 0.0)
