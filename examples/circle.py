"""A policy in plain Python. Try it: chronos demo --model examples/circle.py:Circle --episodes 1"""

import numpy as np

CENTRE_M = np.array([0.25, 0.24, 0.5])
DOWN_XYZW = [-0.707, -0.707, 0, 0]
RADIUS_M = 0.06
SPEED_RAD_PER_S = 1.5


class Circle:
    """Moves the hand around a level circle, onward from wherever it was last seen."""

    streams = {"pose": 1}  # the robot file's streams that it needs, and how many samples of each
    action_period_s = 0.05
    horizon = 16  # actions in a chunk

    def predict(self, samples: dict, times_ns: np.ndarray) -> np.ndarray:
        pose, capture_ns = samples["pose"].values[-1], samples["pose"].capture_ns[-1]
        x, y, _ = pose[:3] - CENTRE_M
        angles = np.arctan2(y, x) + SPEED_RAD_PER_S * (times_ns - capture_ns) / 1e9
        actions = np.tile([*CENTRE_M, *DOWN_XYZW, 0.1], (self.horizon, 1))  # 0.1 m is the gripper
        actions[:, :2] += RADIUS_M * np.column_stack([np.cos(angles), np.sin(angles)])
        return actions
