"""Confidence intervals of success rates."""

import math

_Z = 1.96


def compute_wilson_interval(successes: float, trials: int) -> tuple[float, float]:
    """Return Wilson's 95% interval in percent. It is conservative if `successes` counts halves."""
    from scipy.stats import binomtest  # Imported here, since loading scipy.stats is slow.

    if not trials:
        return 0.0, 100.0
    # SciPy needs integer counts. Doubling both while scaling z by sqrt(2) leaves the interval
    # unchanged, and the confidence level of z * sqrt(2) is erf(z).
    low, high = binomtest(round(2 * successes), 2 * trials).proportion_ci(math.erf(_Z), "wilson")
    return round(100 * float(low), 1), round(100 * float(high), 1)
