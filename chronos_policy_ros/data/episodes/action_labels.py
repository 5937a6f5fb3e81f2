"""An episode's action labels over time, in the action format that the nodes exchange."""

import numpy as np
from scipy.ndimage import uniform_filter1d

from chronos_policy_ros.array_types import Floats, Ints
from chronos_policy_ros.config.arms import Arm
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.data.episodes.episode import get_label_sources
from chronos_policy_ros.data.episodes.time_series import Track
from chronos_policy_ros.geometry.poses import align_quaternion_signs, to_rotation_matrices
from chronos_policy_ros.sensors.wrench import compute_resting_value
from chronos_policy_ros.timing.lag_estimation import Signal
from chronos_policy_ros.timing.units import MS, SECOND

LABEL_PERIOD_NS = 5 * MS


def compute_action_labels(robot: Robot, tracks: dict[str, Track], start_ns: int) -> Signal:
    """Return the actions every LABEL_PERIOD_NS, from `start_ns` to the last label of any arm."""
    end_ns = max(
        int(tracks[get_label_sources(robot, name)[0]].capture_ns[-1]) for name in robot.arms
    )
    times_ns = np.arange(start_ns, end_ns + LABEL_PERIOD_NS, LABEL_PERIOD_NS)
    parts = []
    for name, arm in robot.arms.items():
        arm_series, gripper_series = get_label_sources(robot, name)
        parts.append(_resample(tracks[arm_series], times_ns, pose=arm.action != "joints"))
        if arm.action == "compliance":
            parts += _compute_compliance(robot, arm, tracks, times_ns)
        if gripper_series:
            # A gripper is often commanded only on change, so its value holds in between.
            parts.append(tracks[gripper_series].to_signal().sample_held(times_ns))
    return Signal(times_ns, np.concatenate(parts, axis=1))


def _resample(track: Track, times_ns: Ints, *, pose: bool = False) -> Floats:
    values = track.read_values()
    if pose:
        values[:, 3:] = align_quaternion_signs(values[:, 3:])
    return Signal(track.capture_ns, values).interpolate(times_ns)


def _compute_compliance(
    robot: Robot, arm: Arm, tracks: dict[str, Track], times_ns: Ints
) -> list[Floats]:
    """Return the virtual pose and stiffness that produce the recorded force (Hou et al. 2025)."""
    settings = arm.compliance_labels
    applied_n = np.zeros((len(times_ns), 3))
    for name in arm.force:
        track, stream = tracks[name], robot.streams[name]
        applied_n -= _resample(track, times_ns)[:, :3]
        if stream.tared:
            applied_n += compute_resting_value(
                track.capture_ns, track.read_values(), int(times_ns[0])
            )[:3]
    window = max(round(settings.smoothing_s * SECOND / LABEL_PERIOD_NS), 1) | 1
    applied_n = uniform_filter1d(applied_n, window, axis=0, mode="nearest")
    magnitude_n = np.linalg.norm(applied_n, axis=1, keepdims=True)
    stiffness = np.interp(magnitude_n, settings.force_n, settings.stiffness_n_per_m[::-1])
    offset = np.where(magnitude_n < settings.force_n[0], 0, applied_n / stiffness)
    virtual = _resample(tracks[arm.state], times_ns, pose=True)
    virtual[:, :3] += np.einsum("nij,nj->ni", to_rotation_matrices(virtual[:, 3:]), offset)
    return [virtual, stiffness]
