"""Conversion between requests and the `ModelInput` messages of a run log."""

from collections.abc import Mapping

import numpy as np

from chronos_policy_ros.config.streams import Stream
from chronos_policy_ros.messages import ActionChunk, ModelInput, Samples, decode_samples
from chronos_policy_ros.runtime.policy import PolicyRequest, PolicySpec
from chronos_policy_ros.timing.history import Histories, SampleWindow

_EMPTY = np.zeros(0, np.float32)


class InputLog:
    """Converts one run's requests to messages. A sample is written only when first selected."""

    def __init__(self) -> None:
        self._written_ns: dict[str, set[int]] = {}

    def make_message(self, request: PolicyRequest, chunk: ActionChunk, speed: float) -> ModelInput:
        samples = []
        for name, window in request.windows.items():
            if new_samples := self._collect_new_samples(name, window):
                samples.append(new_samples)
        prefix, weights = request.prefix or (_EMPTY, _EMPTY)
        return ModelInput(
            chunk.run,
            chunk.request_ns,
            chunk.first_action_ns,
            samples,
            request.noise.ravel(),
            prefix.ravel(),
            weights.ravel(),
            speed,
        )

    def _collect_new_samples(self, name: str, window: SampleWindow) -> Samples | None:
        values = dict(zip(window.capture_ns.tolist(), window.values, strict=True))
        oldest_ns = min(values)
        written_ns = {time_ns for time_ns in self._written_ns.get(name, ()) if time_ns >= oldest_ns}
        self._written_ns[name] = written_ns | values.keys()
        new_ns = sorted(values.keys() - written_ns)
        if not new_ns:
            return None
        return Samples.from_values(name, new_ns, [values[time_ns] for time_ns in new_ns])


def restore_request(
    message: ModelInput, streams: Mapping[str, Stream], spec: PolicySpec, histories: Histories
) -> PolicyRequest | None:
    """Add the message's samples to `histories`. Return its request once no stream is missing."""
    for samples in message.samples:
        if samples.stream in histories:
            values = decode_samples(samples, streams[samples.stream])
            for capture_ns, value in zip(samples.capture_ns.tolist(), values, strict=True):
                histories[samples.stream].add(capture_ns, value)
    if histories.missing:
        return None
    # For a policy with a different horizon, the recorded noise is repeated or truncated.
    noise = np.resize(message.noise, spec.noise_shape)
    prefix = None
    if message.prefix.size and message.prefix.size == noise.size:
        prefix = message.prefix.reshape(noise.shape).copy(), message.prefix_weights[:, None].copy()
    return PolicyRequest(
        histories.select_windows(message.speed), message.first_action_ns, noise, prefix
    )
