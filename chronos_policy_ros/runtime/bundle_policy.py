"""The policy interface, implemented by a bundle."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from chronos_policy_ros.array_types import Array, Floats
from chronos_policy_ros.runtime.backends.base import Backend
from chronos_policy_ros.runtime.bundle.bundle import Bundle
from chronos_policy_ros.runtime.bundle.manifest import ACTIONS
from chronos_policy_ros.runtime.bundle.processing import (
    build_network_inputs,
    to_model_actions,
    to_robot_actions,
)
from chronos_policy_ros.runtime.policy import PolicyRequest
from chronos_policy_ros.timing.history import SampleWindow
from chronos_policy_ros.timing.units import SECOND


class BundlePolicy:
    """Normalizes samples, runs the network on a back end, and restores its actions."""

    def __init__(self, bundle: Bundle, backend: Backend) -> None:
        self.spec = bundle.spec
        self.backend_name = backend.name
        self.home = bundle.manifest.home
        self._manifest = bundle.manifest
        self._backend = backend
        self._action_times_s = (self._manifest.action_offsets_ns / SECOND).astype(np.float32)
        self.reset()

    def reset(self) -> None:
        self._encoded: dict[str, dict[int, Any]] = {name: {} for name in self._manifest.cameras}

    def predict(self, request: PolicyRequest) -> Floats:
        """Run the network. Relative poses become absolute here, against the observed pose."""
        manifest, windows = self._manifest, request.windows
        inputs = build_network_inputs(manifest, windows, np.array(request.first_action_ns))
        for stream, camera in manifest.cameras.items():
            images: Any = self._encode_window(stream, windows[stream])
            inputs[camera] = inputs[camera]._replace(values=images)
        chunk = self._backend.predict(inputs, self._action_times_s, request.noise, request.prefix)
        return to_robot_actions(manifest, manifest.scales[ACTIONS].denormalize(chunk), windows)

    def normalized(self, actions: Floats, windows: Mapping[str, SampleWindow]) -> Floats:
        encoded = to_model_actions(self._manifest, actions, windows)
        return self._manifest.scales[ACTIONS].normalize(encoded)

    def encode(self, stream: str, capture_ns: int, pixels: Array) -> Any:
        """Return an image's encoding, which is computed once and cached."""
        encoded = self._encoded[stream]
        if capture_ns not in encoded:
            encoded[capture_ns] = self._backend.encode(self._manifest.cameras[stream], pixels)
        return encoded[capture_ns]

    def _encode_window(self, stream: str, window: SampleWindow) -> list[Any]:
        """Return the window's encodings, and evict those of images older than the window."""
        encoded = self._encoded[stream]
        times_ns = window.capture_ns.tolist()
        for expired_ns in [time_ns for time_ns in encoded if time_ns < times_ns[0]]:
            del encoded[expired_ns]
        images = zip(times_ns, window.values, strict=True)
        return [self.encode(stream, time_ns, pixels) for time_ns, pixels in images]
