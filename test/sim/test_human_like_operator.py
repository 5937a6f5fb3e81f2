import numpy as np

from chronos_policy_ros.data.episodes.time_series import find_gaps
from chronos_policy_ros.data.rosbag.reader import find_single_bag
from chronos_policy_ros.data.validation.episode_report import IDLE, review_bag
from chronos_policy_ros.sim import collect
from chronos_policy_ros.sim.config import SimConfig
from chronos_policy_ros.sim.scripted_operator import HumanLikeOperator, ScriptedOperator


def test_human_like_operator_pauses_and_all_its_motion_is_usable(tmp_path, robot, monkeypatch):
    monkeypatch.setattr(collect, ScriptedOperator.__name__, HumanLikeOperator)
    (bag,) = collect.collect_demonstrations("conveyor", 1, tmp_path, 0, SimConfig(camera_hz=5))
    (review,) = review_bag(robot, find_single_bag(bag))
    pauses = find_gaps(review.episode.load_raw_track("arm.target").capture_ns)
    assert np.diff(pauses).sum() > 0.5e9
    assert review.findings == []
    assert review.usable_s > 0.99 * (review.duration_s - review.left_out_s[IDLE])
