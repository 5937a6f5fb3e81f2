import logging
import time
from html import unescape

import numpy as np
import pyqtgraph
import pytest

from chronos_policy_ros import serialization
from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.data.rosbag.reader import find_bags, find_single_bag
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.messages import (
    ActionChunk,
    ChunkReport,
    ExecutorStatus,
    ModelInput,
    MotionTrace,
    Samples,
    ServerStatus,
    StreamHealth,
    pack,
)
from chronos_policy_ros.monitor.confidence_interval import compute_wilson_interval
from chronos_policy_ros.monitor.panel import Panel
from chronos_policy_ros.monitor.reports.html_builder import render_page
from chronos_policy_ros.monitor.reports.run_report import RunReport
from chronos_policy_ros.monitor.run_log.recorder import RunLogRecorder, get_run_log_directory
from chronos_policy_ros.monitor.telemetry import Telemetry, describe_limit_delay
from chronos_policy_ros.monitor.trials import Trials
from chronos_policy_ros.timing.units import MS, SECOND
from fixtures.browser import load_page
from fixtures.support import CONVEYOR, EPOCH_NS, ROOT, edit_robot_file, wait_until

LOG = logging.getLogger(__name__)
MARKUP = "<img src=x onerror=alert(1)>$a$"


def generate_messages(requests, start_ns=EPOCH_NS, inference=30, transport=5):
    """Yield (now_ns, messages) per request. Images arrive 120 ms late; the delays are in ms."""
    rng = np.random.default_rng(0)
    for now_ns in range(start_ns, start_ns + requests * 100 * MS, 100 * MS):
        times_ns = now_ns, now_ns + inference * MS, now_ns + 10 * MS, 50 * MS
        received_ns = now_ns + (inference + transport) * MS
        stream_times = {
            "streams": [MARKUP],
            "capture_ns": np.array([now_ns - 121 * MS]),
            "arrival_ns": np.array([now_ns - MS]),
        }
        samples = Samples.from_values(
            "camera", [now_ns], [rng.integers(256, size=(96, 96, 3), dtype=np.uint8)]
        )
        yield (
            now_ns,
            [
                ExecutorStatus(now_ns, 1, start_ns, "running", MARKUP, MARKUP),
                ServerStatus(0, MARKUP, "cpu", max_start_delay_ns=200 * MS),
                StreamHealth(
                    MARKUP, now_ns - 121 * MS, count=3 * (now_ns - start_ns) // (100 * MS) + 1
                ),
                ChunkReport(now_ns, received_ns, received_ns + MS, 1, True),
                ActionChunk(
                    1,
                    *times_ns,
                    16,
                    np.zeros(128),
                    np.zeros(2, int),
                    estimate_ns=10 * MS,
                    **stream_times,
                ),
                ModelInput(1, now_ns, now_ns, [samples], *np.zeros((3, 0), np.float32)),
            ],
        )


def record_requests(recorder, requests, start_ns=EPOCH_NS, **stages_ms):
    for now_ns, messages in generate_messages(requests, start_ns, **stages_ms):
        for message in messages:
            recorder.add(type(message), now_ns, pack(message))
        recorder.update(messages[0], now_ns)


def test_panel_shows_metrics_as_plain_text_and_bounds_its_history():
    pyqtgraph.mkQApp()
    telemetry, calls = Telemetry(), []
    panel = Panel(telemetry, lambda: None, lambda service: calls.append(service) or "Done.")
    for _, messages in generate_messages(1000):
        for message in messages:
            telemetry.add(message)
    panel.refresh()
    assert not panel.grab().isNull()
    rows = dict(
        zip(
            panel.metric_names.text().split("\n\n"),
            panel.metric_values.text().split("\n\n"),
            strict=True,
        )
    )
    assert rows["latency"] == "36.0 ms, estimated 10.0"
    assert (rows["sensor"], rows["inference"], rows["transport"]) == (
        "120.0 ms",
        "30.0 ms",
        "5.0 ms",
    )
    assert rows[MARKUP] == "30 Hz, 121 ms old"
    assert MARKUP in panel.headline.text()
    assert panel.curves["dropped"].getData()[0][-2:].tolist() == [10, 36]
    assert len(telemetry.requests) == 200
    for button in panel.buttons.values():
        button.click()
        wait_until(lambda: panel.refresh() or panel.reply_label.text() == "Done.")
    assert wait_until(lambda: sorted(calls) == ["hand_back", "home", "start", "stop", "take_over"])
    panel.timer.stop()


def test_report_names_the_slowest_stage_and_escapes_markup(tmp_path):
    recorder = RunLogRecorder(CONVEYOR, LOG, tmp_path / "<i>")
    record_requests(recorder, 300)
    recorder.close()
    report = RunReport(tmp_path / "<i>")
    html = report.render_html()
    assert (report.summary.stage, report.summary.requests) == ("sensor", 300)
    assert "<img src=x" not in html and "<i>" not in html
    assert html.count("&lt;img src=x") >= 4
    assert "http" not in html.replace("http-equiv", "").split("base64")[0]
    (tmp_path / "page.html").write_text(html)
    assert load_page(tmp_path / "page.html") == ([], 10)


def record_statuses(bag_path, statuses):
    recorder = RunLogRecorder(CONVEYOR, LOG, bag_path)
    for status in statuses:
        recorder.add(ExecutorStatus, status.time_ns, pack(status))
        recorder.update(status, status.time_ns)
    recorder.close()


def test_report_selects_the_last_hold_over_a_later_successful_run(tmp_path):
    statuses = []
    for run, (state, reason) in enumerate([("hold", "force"), ("shadow", "stopped")]):
        start_ns = EPOCH_NS + 5 * run * SECOND
        end_ns = start_ns + SECOND // 5
        statuses.append(ExecutorStatus(start_ns, run, start_ns, "running"))
        statuses.append(ExecutorStatus(end_ns, run, start_ns, state, reason, "Why."))
    record_statuses(tmp_path / "flight", statuses)
    report = RunReport(tmp_path / "flight")
    assert report.cause == "Run 1 of 2 ended after 0.2 s in the hold 'force'. Why."
    assert report.cause in unescape(report.render_html())


def test_report_and_headline_name_the_limit_that_cost_time(tmp_path):
    key = "arm.limits.speed_m_per_s"
    running = ExecutorStatus(EPOCH_NS, 1, EPOCH_NS, "running")
    limited = running._replace(time_ns=EPOCH_NS + 4 * SECOND, limited_ms=1500, limited_by=key)
    record_statuses(tmp_path / "flight", [running, limited])
    report = RunReport(tmp_path / "flight")
    assert f"<td>1.5 s, mostly to {key}</td>" in report.render_html()
    for text in (report.cause, report.telemetry.format_headline()):
        assert f"Limits cost 1.5 s, mostly `{key}`. `chronos train --write` sets" in text
    blocked = limited._replace(limited_by="arm.limits.distance_m")
    assert "`arm.limits.distance_m`. The arm fell behind" in describe_limit_delay(blocked)
    # Older run logs have no `limited_by`.
    assert describe_limit_delay(limited._replace(limited_by="")).startswith("Limits cost 1.5 s. ")
    assert describe_limit_delay(limited._replace(limited_ms=20)) == ""


def test_content_security_policy_blocks_remote_images(tmp_path):
    html = render_page("page.html", "") + '<img src="http://127.0.0.1:9/a.png">'
    (tmp_path / "page.html").write_text(html)
    errors, image_count = load_page(tmp_path / "page.html")
    assert "Content Security Policy" in errors[0] and image_count == 1


@pytest.mark.parametrize("stage", ["inference", "transport"])
def test_report_names_a_stage_that_is_slower_than_the_sensor(stage, tmp_path):
    recorder = RunLogRecorder(CONVEYOR, LOG, tmp_path / "flight")
    record_requests(recorder, 10, **{stage: 130})
    recorder.close()
    summary = RunReport(tmp_path / "flight").summary
    assert (summary.stage, summary.stages_ms[stage]) == (stage, 130)


@pytest.mark.parametrize("robot_file", ["conveyor.yaml", "conveyor-joints.yaml"])
def test_run_log_has_images_motion_and_force_as_standard_messages(robot_file, tmp_path):
    path = CONVEYOR.with_name(robot_file)
    robot = load_robot(path)
    joints = robot.get_joint_names(robot.arms["arm"])
    targets = np.arange(3.0 * (len(joints) or 7)).reshape(3, -1)
    sent_ns = EPOCH_NS + 10 * MS * np.arange(3)
    capture_ns = sent_ns[[0, 0, 1]] - MS
    columns = sent_ns, targets.ravel(), np.full(3, 0.04), capture_ns, -targets.ravel()
    force = serialization.make_wrench_message(EPOCH_NS, "tool", np.arange(6.0))
    recorder = RunLogRecorder(path, LOG, tmp_path / "flight")
    recorder.add(MotionTrace, EPOCH_NS, pack(MotionTrace("arm", not joints, EPOCH_NS, *columns)))
    recorder.add_wrench("wrench", EPOCH_NS, serialization.serialize(force))
    record_requests(recorder, 2)
    recorder.close()

    bag = find_single_bag(tmp_path / "flight")
    by_topic = {}
    for entry in bag.read_records():
        if not entry.channel.type.startswith("chronos_msgs"):
            by_topic.setdefault(entry.channel.topic, []).append(bag.deserialize_record(entry))

    def get_first_components(topic):
        return [
            (
                serialization.get_stamp_ns(state),
                state.position[0] if joints else state.pose.position.x,
            )
            for state in by_topic[topic]
        ]

    assert get_first_components("/flight/arm/target") == list(
        zip(sent_ns, targets[:, 0], strict=True)
    )
    assert get_first_components("/flight/arm/measured") == [
        (capture_ns[i], -targets[i, 0]) for i in (0, 2)
    ]
    assert [width.data for width in by_topic["/flight/arm/gripper_target"]] == [0.04]
    assert by_topic["/flight/wrench/wrench"] == [force]
    expected_images = [messages[-1].samples[0].data for _, messages in generate_messages(2)]
    assert np.array_equal(
        [image.data for image in by_topic["/flight/camera/image"]], expected_images
    )


def test_headline_reports_an_executor_status_timeout(monkeypatch):
    telemetry = Telemetry()
    telemetry.add(ExecutorStatus(EPOCH_NS, 1, EPOCH_NS, "running"))
    assert telemetry.format_headline() == "Running. The policy is driving."
    telemetry.add(ExecutorStatus(EPOCH_NS, 2, EPOCH_NS, "running", driver="operator"))
    assert telemetry.format_headline() == "Running. The operator is driving."
    later_s = time.monotonic() + 1.1
    monkeypatch.setattr(time, "monotonic", lambda: later_s)
    assert telemetry.has_timed_out
    assert "silent" in telemetry.format_headline()


def test_report_rejects_a_demonstration_bag():
    with pytest.raises(ChronosError, match="holds no run"):
        RunReport(ROOT / "test/release/0.1.0/take")


def test_oldest_run_logs_are_deleted_at_the_size_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (get_run_log_directory() / "mine").mkdir(parents=True)
    recorder = RunLogRecorder(
        edit_robot_file(tmp_path / "robot.yaml", {"flight_recorder_gb": 0.002}), LOG
    )
    for run in range(6):
        record_requests(recorder, 20, EPOCH_NS + run * 10 * SECOND)
    recorder.close()
    bags = find_bags([get_run_log_directory()])
    assert len(bags) == 3 and (get_run_log_directory() / "mine").exists()
    assert next(bags[-1].read_records()).arrival_ns == EPOCH_NS + 50 * SECOND
    record_requests(recorder, 400, EPOCH_NS + 100 * SECOND)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.mcap")) < 2.3 * 10**6


def test_wilson_interval_matches_reference_values():
    assert compute_wilson_interval(81, 263) == (25.5, 36.6)
    assert compute_wilson_interval(0, 20) == (0, 16.1)
    assert compute_wilson_interval(2.5, 4) == (21.9, 90.8)
    assert compute_wilson_interval(0, 0) == (0, 100)


def test_trials_are_balanced_scored_and_resumed(tmp_path):
    arguments = [tmp_path / "a", tmp_path / "b"], ["none", "perturbed"], 4
    trials = Trials.open(tmp_path, *arguments)
    assert all(len(set(trials.order[start : start + 4])) == 4 for start in range(0, 16, 4))
    assert len({Trials.open(tmp_path, *arguments).order for _ in range(3)}) > 1
    for grade in ["fault"] + ["full"] * 8 + ["partial"] * 4 + ["failed"] * 4:
        trials = trials.record_result(tmp_path, grade, "")
        assert Trials.open(tmp_path, *arguments) == trials
    assert {(row.score, row.trials) for row in trials.compute_scores()} == {(62.5, 4)}
    assert sum(row.stack_faults for row in trials.compute_scores()) == 1
    with pytest.raises(ChronosError, match="other models"):
        Trials.open(tmp_path, arguments[0], ["none"], 4)
