"""Pedals and buttons: the enable input and the takeover input."""

from rosbags.serde import SerdeError

from chronos_policy_ros import serialization
from chronos_policy_ros.config.teleop import Button, Enable, Takeover
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.execution.termination import Termination, TerminationReason
from chronos_policy_ros.timing.units import MS, to_ns


class EnableInput:
    """Allows motion only while messages keep arriving with an enabling value."""

    def __init__(self, config: Enable) -> None:
        self._config = config
        self._max_age_ns = to_ns(config.max_age_s)
        self._message_ns: int | None = None
        self._error = ""

    def on_message(self, data: bytes, arrival_ns: int) -> None:
        """Process one serialized message. An unreadable one counts as released."""
        self._message_ns = arrival_ns
        self._error = ""
        try:
            if not is_pressed("enable", self._config, data):
                topic = self._config.topic
                self._error = (
                    f"{topic} does not allow motion. Hold the pedal down, or clear the stop."
                )
        except ChronosError as error:
            self._error = str(error)

    def check_enabled(self, now_ns: int) -> Termination | None:
        topic = self._config.topic
        if self._message_ns is None:
            text = f"nothing has come on {topic}. Start its driver."
        elif abs(now_ns - self._message_ns) > self._max_age_ns:
            text = (
                f"{topic} has been silent for over {self._max_age_ns / MS:.0f} ms. Make its "
                "driver publish all the time, not only on a change."
            )
        elif self._error:
            text = self._error
        else:
            return None
        return Termination(TerminationReason.NOT_ENABLED, f"enable: {text}")


class TakeoverInput:
    """Converts a pedal's presses and releases to takeover and hand-back requests."""

    def __init__(self, config: Takeover) -> None:
        self._config = config
        self._pressed: bool | None = None

    def on_message(self, data: bytes, *, is_running: bool, is_teleoperating: bool) -> bool | None:
        """Return True to take over, False to hand back, or None if the message changes nothing.

        A pedal that is already down at its first message starts no run.
        """
        previous, self._pressed = self._pressed, is_pressed("takeover", self._config, data)
        if self._pressed == previous or (previous is None and not (is_running and self._pressed)):
            return None
        if self._config.mode == "hold":
            return self._pressed
        return not is_teleoperating if self._pressed else None


def is_pressed(section: str, config: Button, data: bytes) -> bool:
    """Decode one serialized message. `section` is the button's key in the robot file."""
    try:
        message = serialization.deserialize(data, config.message_type)
    except SerdeError as error:
        raise ChronosError(
            f"{config.topic} does not carry {config.message_type}. Correct `{section}.type`."
        ) from error
    if config.button is None:
        return bool(message.data) != config.inverted
    if config.button >= len(message.buttons):
        raise ChronosError(
            f"{config.topic} has {len(message.buttons)} buttons, counted from 0. Correct "
            f"`{section}.button`."
        )
    return bool(message.buttons[config.button]) != config.inverted
