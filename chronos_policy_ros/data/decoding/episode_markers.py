"""The markers that divide a bag into episodes."""

from collections.abc import Sequence
from typing import NamedTuple

MARKER_TOPIC = "/chronos/markers"
MARKER_TYPE = "std_msgs/msg/String"
SUCCESS_FILE = "success"
"""A file in an episode's directory that marks a success after the bag was closed."""


class EpisodeSpan(NamedTuple):
    start_ns: int
    end_ns: int
    success: bool = False


def find_episode_spans(
    markers: Sequence[tuple[int, str]], first_ns: int, last_ns: int
) -> list[EpisodeSpan]:
    """Return the episodes that (time_ns, marker) pairs delimit between `first_ns` and `last_ns`.

    `success` and `discard` apply to the running episode, or else to the preceding one.
    """
    if not any(marker == "start" for _, marker in markers):
        markers = [(first_ns, "start"), *markers]
    spans: list[EpisodeSpan | None] = []
    for time_ns, marker in markers:
        span = spans[-1] if spans else None
        if span and marker == "success":
            span = span._replace(success=True)
        if span:
            ended = span._replace(end_ns=min(span.end_ns, time_ns))
            spans[-1] = {"discard": None, "stop": ended, "start": ended}.get(marker, span)
        if marker == "start":
            spans.append(EpisodeSpan(time_ns, last_ns))
    return [span for span in spans if span]
