import numpy as np
import pytest

from chronos_policy_ros.messages import StreamHealth
from chronos_policy_ros.sensors.camera.freeze_detection import (
    FrozenCameraDetector,
    is_camera_frozen,
)
from chronos_policy_ros.timing.units import MS

MAX_AGE_NS = 500 * MS


def test_frozen_needs_both_a_long_repeat_and_visible_motion():
    moving, sign_flip = np.array([[0.0, 1.0], [0.03, 1.0]]), np.array([[0.0, 1.0], [0.01, -1.0]])
    assert is_camera_frozen(501 * MS, MAX_AGE_NS, [sign_flip, moving])
    assert not is_camera_frozen(500 * MS, MAX_AGE_NS, [moving])
    assert not is_camera_frozen(501 * MS, MAX_AGE_NS, [sign_flip, np.zeros((0, 2))])


@pytest.mark.parametrize(
    ("images_change", "motion_ms", "expected_ms"),
    [(False, 100, 550), (False, 700, 850), (False, 2000, None), (True, 100, None)],
)
def test_detector_waits_for_max_age_and_for_an_image_after_the_motion(
    images_change, motion_ms, expected_ms
):
    detector = FrozenCameraDetector(MAX_AGE_NS)
    frozen_ms = []
    for time_ms in range(0, 1000, 50):
        health = StreamHealth("camera", time_ms * MS, time_ms * MS if images_change else 0)
        state = np.array([0.03 if time_ms >= motion_ms else 0.0])
        if detector.update(health, state, time_ms * MS):
            frozen_ms.append(time_ms)
    assert min(frozen_ms, default=None) == expected_ms
