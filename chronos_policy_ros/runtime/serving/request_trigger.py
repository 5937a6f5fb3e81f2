"""Scheduling of the policy server's requests."""

from chronos_policy_ros.timing.units import MS

REPORT_TIMEOUT_NS = 300 * MS


class RequestTrigger:
    """Triggers a request on a new image, up to a mean rate, or after a timeout without one."""

    def __init__(self, period_ns: int, *, on_images: bool = True) -> None:
        self._period_ns = period_ns
        self._on_images = on_images
        self.reset()

    def reset(self) -> None:
        self._slot_ns = 0
        self._busy_until_ns = 0
        self._has_new_image = False
        self._image_timeout_ns = self._period_ns // 3

    def await_image(self, now_ns: int) -> None:
        """Trigger a request on the next image, or one period after `now_ns` without one."""
        self.reset()
        self._slot_ns = now_ns
        self._image_timeout_ns = self._period_ns

    def on_image(self, now_ns: int) -> None:
        # An image may be slightly early for its slot. One before `earliest_ns` is ignored: it would
        # be stale by then, and the next one is due soon.
        if now_ns >= self.earliest_ns:
            self._has_new_image = True

    @property
    def earliest_ns(self) -> int:
        """The earliest time at which an image triggers a request."""
        return self._slot_ns - self._period_ns // 4

    @property
    def due_ns(self) -> int:
        """The next request's time: before its slot with a new image, and after it without one."""
        if not self._on_images:
            slack_ns = 0
        elif self._has_new_image:
            slack_ns = -self._period_ns // 4
        else:
            slack_ns = self._image_timeout_ns
        return max(self._slot_ns + slack_ns, self._busy_until_ns)

    def on_request(self, now_ns: int) -> None:
        self._slot_ns = max(self._slot_ns, now_ns) + self._period_ns
        self._has_new_image = False
        self._image_timeout_ns = self._period_ns // 3

    def on_chunk_sent(self, at_ns: int) -> None:
        """Block the next request until this chunk's report arrives or times out."""
        self._busy_until_ns = at_ns + REPORT_TIMEOUT_NS

    def on_chunk_report(self) -> None:
        self._busy_until_ns = 0
