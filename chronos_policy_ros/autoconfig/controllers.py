"""Query the controller presets for `chronos init`."""

from collections.abc import Mapping, Sequence
from typing import Any

from chronos_policy_ros.execution.controllers.registry import ADAPTERS


def infer_controller_section(
    topics: Sequence[str], types: Mapping[str, str]
) -> dict[str, Any] | None:
    """Return the section for the first recognized target in `topics`. `types` has every topic."""
    for topic in topics:
        for preset in ADAPTERS:
            if keys := ADAPTERS[preset].generate_config(topic, types):
                return {"preset": preset, **keys}
    return None


def find_solver_topics(types: Mapping[str, str]) -> set[str]:
    """Return the topics that resemble a measured state but carry a controller's own command."""
    return {topic for preset in ADAPTERS for topic in ADAPTERS[preset].find_solver_topics(types)}
