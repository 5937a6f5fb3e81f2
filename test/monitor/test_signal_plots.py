import numpy as np

from chronos_policy_ros.monitor.reports.signal_plots import (
    EXCLUDED,
    SignalRow,
    TimeMark,
    plot_signals,
)
from chronos_policy_ros.timing.lag_estimation import Signal
from chronos_policy_ros.timing.units import SECOND


def test_plot_does_not_depend_on_the_previous_one():
    times_ns = np.arange(10) * SECOND
    ramp = Signal(times_ns, np.arange(10.0)[:, None])
    rows = [SignalRow("a", [ramp]), SignalRow("b")]
    expected = plot_signals((0, 5 * SECOND), rows)
    other_rows = [SignalRow("c", measured=[Signal(times_ns, -1e7 * ramp.values)])] * 2
    assert plot_signals((0, 9 * SECOND), other_rows, [TimeMark(EXCLUDED, 0, SECOND)]) != expected
    assert plot_signals((0, 5 * SECOND), rows) == expected
