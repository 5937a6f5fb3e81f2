"""Without a lead, a replay lags by the actuation lag: 84 mrad for a fast arm with 35 ms."""

import pytest

from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.timing.units import MS
from chronos_policy_ros.tools.episode_replay import compute_leads_ns
from fixtures.support import edit_robot_file


@pytest.mark.parametrize(("labels", "lead_ns"), [("measured", 35 * MS), ("commands", 0)])
def test_only_measured_labels_are_sent_early(tmp_path, labels, lead_ns):
    changes = {"arms.arm.labels": labels, "arms.arm.controller.actuation_lag_s": 0.035}
    robot = load_robot(edit_robot_file(tmp_path / "robot.yaml", changes))
    assert compute_leads_ns(robot).tolist() == [lead_ns, 0]
