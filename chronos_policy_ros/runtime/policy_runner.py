"""The path from history to actions, for the server, evaluation, replay and the Python API."""

from collections.abc import Mapping

import numpy as np

from chronos_policy_ros.array_types import Array, Floats
from chronos_policy_ros.errors import PolicyFailedError
from chronos_policy_ros.runtime.policy import ChunkPolicy, PolicyRequest, Prefix
from chronos_policy_ros.runtime.serving.frame_prefetch import EncodingPolicy
from chronos_policy_ros.timing.history import Histories, SampleWindow, get_newest_capture_ns
from chronos_policy_ros.timing.time_scaling import to_model_time_ns, to_real_duration_ns


class PolicyRunner:
    """Keeps the history that a policy declares, builds its requests and runs it."""

    def __init__(self, policy: ChunkPolicy, seed: int = 0, *, latest: bool = False) -> None:
        """With `latest`, requests hold the latest samples, whatever spacing the policy declares."""
        self._policy = policy
        sampling = policy.spec.sampling
        if latest:
            sampling = {name: rule._replace(latest=True) for name, rule in sampling.items()}
        # Without a camera, the newest sample of any stream serves as the newest frame.
        self._cameras = policy.spec.cameras or list(sampling)
        self.histories = Histories(sampling, self._cameras)
        self._rng = np.random.default_rng(seed)
        self.speed = 1.0

    def set_speed(self, speed: float) -> None:
        """Set the ratio of the policy's clock rate to real time."""
        if speed != self.speed:
            self.speed = speed
            # The policy's cache is keyed by times on the previous clock.
            self._policy.reset()

    @property
    def action_period_ns(self) -> int:
        """The real time between two actions."""
        return to_real_duration_ns(self._policy.spec.action_period_ns, self.speed)

    def select_windows(self) -> dict[str, SampleWindow]:
        return self.histories.select_windows(self.speed)

    def clear_history(self) -> None:
        self.histories.clear()
        self._policy.reset()

    @property
    def supports_prefetch(self) -> bool:
        """Whether the policy caches frames, and a request holds more than the triggering one."""
        spec = self._policy.spec
        frame_count = sum(spec.sampling[name].count for name in spec.cameras)
        return frame_count > 1 and isinstance(self._policy, EncodingPolicy)

    def encode_frame(self, stream: str, capture_ns: int, pixels: Array) -> None:
        assert isinstance(self._policy, EncodingPolicy)
        self._policy.encode(stream, to_model_time_ns(capture_ns, self.speed), pixels)

    def get_newest_frame_ns(self, windows: Mapping[str, SampleWindow]) -> int:
        return int(get_newest_capture_ns(windows, self._cameras))

    def make_request(
        self,
        windows: Mapping[str, SampleWindow],
        first_action_ns: int,
        prefix: Prefix | None = None,
    ) -> PolicyRequest:
        """Return a request with newly drawn noise."""
        noise = self._rng.standard_normal(self._policy.spec.noise_shape, np.float32)
        return PolicyRequest(windows, first_action_ns, noise, prefix)

    def predict_actions(self, request: PolicyRequest) -> Floats:
        """Run the policy. The times in `request` are real, and are scaled to the policy's clock."""
        spec = self._policy.spec
        actions = np.asarray(self._policy.predict(self._to_model_time(request)))
        expected = spec.horizon, spec.action_space.width
        if actions.shape != expected:
            raise PolicyFailedError(
                f"The policy returned an array of shape {actions.shape}, not {expected}. "
                "Make it return one row per action, or swap it for another."
            )
        return actions

    def _to_model_time(self, request: PolicyRequest) -> PolicyRequest:
        windows = {
            name: window._replace(capture_ns=to_model_time_ns(window.capture_ns, self.speed))
            for name, window in request.windows.items()
        }
        first_action_ns = to_model_time_ns(request.first_action_ns, self.speed)
        return request._replace(windows=windows, first_action_ns=first_action_ns)
