"""Checks that a policy is compatible with a robot file and with the live streams."""

from collections.abc import Mapping, Sequence
from statistics import median

import numpy as np

from chronos_policy_ros.array_types import Array, Ints
from chronos_policy_ros.config.robot import Robot, Schedule
from chronos_policy_ros.config.streams import Stream
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.geometry.actions import ArmActions
from chronos_policy_ros.runtime.policy import PolicySpec, TrainedStream
from chronos_policy_ros.timing.latency_estimator import LATENCY_WINDOW, LatencyEstimator
from chronos_policy_ros.timing.time_scaling import to_real_duration_ns
from chronos_policy_ros.timing.units import MS, to_ns

MARGIN_NS = 50 * MS
# A value may exceed its trained range by this fraction of the range, and at least by the floor.
_RANGE_MARGIN_FRACTION = 0.25
_RANGE_MARGIN_FLOOR = 0.05
_TARED_DRIFT_N = 10.0
_UNTARED_DRIFT_N = 2.0


def check_compatibility(spec: PolicySpec, robot: Robot) -> None:
    """Raise a ChronosError that names the first mismatch between `spec` and `robot`."""
    mismatches = [
        _find_stream_mismatch(name, robot.observed_streams.get(name), trained.config)
        for name, trained in spec.streams.items()
    ]
    mismatches.append(_find_arm_mismatch(spec, robot))
    for mismatch in mismatches:
        if mismatch:
            raise ChronosError(
                f"The model {spec.name} does not fit the robot file: {mismatch}. "
                "Use the robot file it was trained with, or retrain."
            )


def _find_stream_mismatch(name: str, stream: Stream | None, trained: Stream) -> str | None:
    if stream is None:
        return f"it needs the stream '{name}', which is not observed there"
    if stream.measures != trained.measures:
        return f"'{name}' is {stream.type}, not {trained.type}"
    # The policy defines history lengths and spacings, so they are not compared.
    for key in stream.compatibility_keys:
        if key in trained.compatibility_keys:
            actual, expected = getattr(stream, key), getattr(trained, key)
            if actual != expected:
                return f"streams.{name}.{key} is {actual}, not {expected}"
    return None


def _find_arm_mismatch(spec: PolicySpec, robot: Robot) -> str | None:
    actual = {name: robot.get_arm_actions(arm) for name, arm in robot.arms.items()}
    expected = {name: arm.actions for name, arm in spec.arms.items()}
    # The order matters, because an action concatenates the arms' actions.
    if list(actual.items()) == list(expected.items()):
        return None
    return f"it drives {_format_arms(expected)}, not {_format_arms(actual)}"


def _format_arms(arms: Mapping[str, ArmActions]) -> str:
    return ", ".join(f"{name} ({actions})" for name, actions in arms.items())


def get_leads_ns(robot: Robot, spec: PolicySpec) -> Ints:
    """Return how early each arm's targets, and then its gripper's, are sent."""
    leads = []
    for name, arm in robot.arms.items():
        leads += [
            to_ns(lead_s) for lead_s in arm.get_command_leads_s(spec.arms[name].measured_labels)
        ]
    return np.array(leads, dtype=np.int64)


def find_validation_errors(spec: PolicySpec, robot: Robot) -> list[str]:
    """Return a start error if the policy failed validation and the robot file has no override."""
    if not spec.failed_validation or robot.policy.allow_failed_validation:
        return []
    return [
        "model: it failed validation: on held-out episodes it did little better than holding "
        "still. Train it on more episodes, or set `policy.allow_failed_validation: true`."
    ]


def find_input_errors(
    spec: PolicySpec, values: Mapping[str, Array], frame_ids: Mapping[str, str]
) -> list[str]:
    """Return at most one error for each stream whose current value is outside the trained range.

    `values` holds each stream's newest sample, or a force sensor's resting value.
    """
    errors = []
    relative = {arm.actions.state for arm in spec.arms.values() if arm.actions.relative}
    for name, trained in spec.streams.items():
        error = ""
        frame_id = frame_ids.get(name, trained.frame)
        if name not in values:
            error = "the policy server gets no samples. Check the sensor nodes."
        elif frame_error := trained.config.get_frame_error(trained.frame, frame_id):
            error = frame_error
        elif trained.resting:
            error = _get_drift_error(trained, values[name])
        elif trained.low and name not in relative:
            error = _get_range_error(trained, values[name])
        if error:
            errors.append(f"{name}: {error}")
    return errors


def _get_drift_error(trained: TrainedStream, resting: Array) -> str:
    drift_n = float(np.linalg.norm(resting[:3] - trained.resting[:3]))
    allowed_n = _TARED_DRIFT_N if trained.config.tared else _UNTARED_DRIFT_N
    if drift_n > allowed_n:
        return (
            f"it rests {drift_n:.1f} N from its value in training. "
            "Move the arm out of contact, check the payload, and zero the sensor."
        )
    return ""


def _get_range_error(trained: TrainedStream, value: Array) -> str:
    low, high = np.array(trained.low), np.array(trained.high)
    value = trained.config.get_bounded_values(value)
    margin = np.maximum(_RANGE_MARGIN_FRACTION * (high - low), _RANGE_MARGIN_FLOOR)
    outside = np.flatnonzero((value < low - margin) | (value > high + margin))
    if not outside.size:
        return ""
    index = outside[0]
    return (
        f"number {index + 1} is {value[index]:.3f}, but training saw {low[index]:.3f} to "
        f"{high[index]:.3f}. Start as the demonstrations did, and check the units."
    )


def get_delivery_error(
    spec: PolicySpec, delays_ns: Mapping[str, Sequence[int]], speed: float
) -> str:
    """Return an error for the first stream that is delayed more than in training, or ""."""
    for name, recent_ns in delays_ns.items():
        trained_ns = to_real_duration_ns(to_ns(spec.streams[name].max_age_s), speed)
        if len(recent_ns) == LATENCY_WINDOW and median(recent_ns) > trained_ns + MARGIN_NS:
            return (
                f"{name}: samples reach the model {median(recent_ns) / MS:.0f} ms late, and "
                f"training covered {trained_ns / MS:.0f} ms. Speed the stream up, or train on "
                "this robot's bags."
            )
    return ""


def get_latency_error(
    spec: PolicySpec,
    schedule: Schedule,
    latency: LatencyEstimator,
    request_period_ns: int,
    speed: float,
) -> str:
    """Return an error if latency exceeds the trained range or a chunk would run out, or ""."""
    trained_ns = to_real_duration_ns(spec.max_start_delay_ns, speed)
    remedy = "Use a faster machine or fewer steps (`chronos export --steps`)"
    duration_ns = to_real_duration_ns((spec.horizon - 1) * spec.action_period_ns, speed)
    if schedule == "timed":
        if latency.median_ns > trained_ns + MARGIN_NS:
            return (
                f"model: its latency is {latency.median_ns / MS:.0f} ms, and training covered "
                f"{trained_ns / MS:.0f} ms. {remedy}, or train with a longer `max_start_delay_s`."
            )
        duration_ns += min(latency.low_ns, trained_ns)
    required_ns = latency.high_ns + max(request_period_ns, latency.median_ns)
    if required_ns > duration_ns:
        return (
            f"model: a chunk lasts {duration_ns / MS:.0f} ms from its request, and the next may "
            f"take {required_ns / MS:.0f} ms. {remedy}, or raise `policy.request_rate_hz`."
        )
    return ""
