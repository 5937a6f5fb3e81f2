"""The QoS profile of this package's publishers and subscriptions."""

from typing import Any

from rclpy.duration import Infinite
from rclpy.qos import LivelinessPolicy, QoSProfile, ReliabilityPolicy

DEFAULT_QOS_DEPTH = 100


def make_qos_profile(depth: int, *, reliable: bool = True) -> Any:
    """Return a volatile keep-last profile with no deadline."""
    reliability = ReliabilityPolicy.RELIABLE if reliable else ReliabilityPolicy.BEST_EFFORT
    # The graph reports unset durations as infinite, so profiles compare equal only with these.
    durations = {"deadline": Infinite, "liveliness_lease_duration": Infinite}
    return QoSProfile(
        depth=depth, reliability=reliability, liveliness=LivelinessPolicy.AUTOMATIC, **durations
    )
