"""A different injected delay in each stage of one run, as the panel and the report measure it.

A busy machine only adds time, so the fastest request shows the injected delay.
"""

import numpy as np
import pyqtgraph
import pytest

from chronos_policy_ros.messages import ActionChunk, get_type_name
from chronos_policy_ros.monitor.panel import Panel
from chronos_policy_ros.monitor.reports.run_report import RunReport
from chronos_policy_ros.monitor.telemetry import LATENCY_STAGES
from fixtures.live import LOW_RATE_SIM_CONFIG, make_remap_args, start_live_stack, write_hover_config
from fixtures.relay import Relay

ADDED_MS = {"sensor": 35, "transport": 55, "inference": 80, "controller": 160}


def test_each_injected_delay_is_measured_and_the_largest_is_reported(tmp_path):
    options = {
        "config": write_hover_config(tmp_path / "robot.yaml"),
        "rig": f"{LOW_RATE_SIM_CONFIG},camera_delay_s=0.035,actuation_delay_s=0.16",
        "timing": "slow80",
        "out": tmp_path / "flight",
    }
    remappings = {"policy_server": make_remap_args("/chronos/chunks", "/early")}
    with (
        Relay("/early", "/chronos/chunks", get_type_name(ActionChunk), 0.055),
        start_live_stack(remappings, **options) as live,
    ):
        live.start_moving()
        live.wait_until(lambda: np.isfinite(live.telemetry.compute_metrics().controller_ms))
        pyqtgraph.mkQApp()
        panel = Panel(live.telemetry, live.poll, str)
        panel.refresh()
        panel.timer.stop()
    names, metrics = (
        label.text().split("\n\n") for label in (panel.metric_names, panel.metric_values)
    )
    displayed = dict(zip(names, metrics, strict=True))
    report = RunReport(tmp_path / "flight")
    for stage, added_ms in ADDED_MS.items():
        assert float(displayed[stage].split()[0]) > added_ms - 5
        assert report.summary.stages_ms[stage] > added_ms - 5
    assert report.summary.stage == "controller"

    requests = report.telemetry.requests
    min_ms = dict(zip(LATENCY_STAGES, np.min([r.stages_ms for r in requests], 0), strict=True))
    assert min_ms["transport"] == pytest.approx(ADDED_MS["transport"], abs=10)
    # The model's inference time adds to the injected delay.
    assert ADDED_MS["inference"] <= min_ms["inference"] < ADDED_MS["inference"] + 40
