"""Pose streams from TF: TFMessage on /tf and on the latched /tf_static."""

import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from chronos_policy_ros import serialization
from chronos_policy_ros.config.base import Topic
from chronos_policy_ros.config.streams import (
    Decoder,
    Reading,
    StreamProposal,
    TopicMessages,
    TopicSource,
)
from chronos_policy_ros.sensors.pose import BasePoseStream
from chronos_policy_ros.sensors.tf_buffer import TfChain, TfTree
from chronos_policy_ros.timing.units import MS, to_ns

FrameId = Annotated[str, Field(min_length=1, max_length=200)]
# Common names of an arm's base and tool frames, most likely first.
_BASE_PATTERNS = (r"^base_link$", r"base_link$", r"link_?0$", r"base$")
_TOOL_PATTERNS = (
    r"^tool0$",
    r"tool0$",
    r"tcp$",
    r"(^|_)(ee|eef|end_effector|tool)(_link|_frame)?$",
    r"(flange|hand)$",
    r"link_?\d+$",
)
_MAX_LISTED_FRAMES = 40


class TfStream(BasePoseStream):
    type: Literal["tf"]
    topic: Topic = "/tf"
    frame: FrameId
    child_frame: FrameId

    message_types = (serialization.TRANSFORMS,)
    decoding_keys = ("child_frame",)
    compatibility_keys = ("child_frame",)
    autoconfig_message_count = 2000
    is_fallback = True

    @model_validator(mode="after")
    def _validate_frames(self) -> "TfStream":
        if self.frame == self.child_frame:
            raise ValueError("`frame` and `child_frame` are the same. Name the base and the tool.")
        if self.frame.startswith("/") or self.child_frame.startswith("/"):
            raise ValueError("a frame's name begins with '/'. Remove it.")
        return self

    @property
    def sources(self) -> tuple[TopicSource, ...]:
        static = TopicSource(_get_static_topic(self.topic), serialization.TRANSFORMS, latched=True)
        return static, TopicSource(self.topic, serialization.TRANSFORMS)

    def decoder(self) -> Decoder:
        return _TfDecoder(self)

    @classmethod
    def drafts(cls, topic: str, topics: Mapping[str, TopicMessages]) -> Iterator[StreamProposal]:
        if topic.endswith("_static"):
            return
        tree = TfTree()
        for name in topics.keys() & {topic, _get_static_topic(topic)}:
            for message in topics[name].messages:
                for stamped in message.transforms:
                    tree.add(stamped, 0, 0, static=name != topic)
        frames = tree.frames
        for tool in _find_matching_frames(_TOOL_PATTERNS, frames[::-1]):
            for base in [*_find_matching_frames(_BASE_PATTERNS, frames), tree.find_root(tool)]:
                chain = tree.find_chain(base, tool)
                if chain and chain.dynamic_edges:
                    keys = {"type": "tf", "topic": topic, "frame": base, "child_frame": tool}
                    yield StreamProposal("pose", keys)
                    return


def _get_static_topic(topic: str) -> str:
    return f"{topic}_static"


def _find_matching_frames(patterns: tuple[str, ...], frames: list[str]) -> list[str]:
    return [frame for pattern in patterns for frame in frames if re.search(pattern, frame)]


class _TfDecoder(Decoder):
    """Emits a reading when the stalest moving edge advances, with all edges at its stamp."""

    def __init__(self, stream: TfStream) -> None:
        self._stream = stream
        self._tree = TfTree()
        self._chain: TfChain | None = None
        self._lookup_error = self._get_lookup_error()
        self._stamp_ns: int | None = None
        self._arrival_ns = 0

    def decode(self, message: Any, arrival_ns: int, topic: str) -> Reading | None:
        stream = self._stream
        self._arrival_ns = arrival_ns
        changed = False
        for stamped in message.transforms:
            stamp_ns = (
                serialization.get_stamp_ns(stamped) if stream.stamp == "header" else arrival_ns
            )
            changed |= self._tree.add(stamped, stamp_ns, arrival_ns, static=topic != stream.topic)
        if changed:
            self._chain = self._tree.find_chain(stream.frame, stream.child_frame)
            self._lookup_error = self._get_lookup_error()
        chain = self._chain
        if chain is None or not chain.dynamic_edges:
            return None
        common_ns = min(edge.newest_ns for edge in chain.dynamic_edges)
        if common_ns == self._stamp_ns or any(
            edge.oldest_ns > common_ns for edge in chain.dynamic_edges
        ):
            return None
        self._stamp_ns = common_ns
        return common_ns, stream.frame, chain.compute_pose(common_ns)

    @property
    def missing_input(self) -> str:
        if self._chain is None or not self._chain.dynamic_edges:
            return self._lookup_error
        stalest = min(self._chain.dynamic_edges, key=lambda edge: edge.newest_ns)
        edge_label = f"from '{stalest.parent}' to '{stalest.child}'"
        gap_ns = self._arrival_ns - stalest.received_ns
        if gap_ns > to_ns(self._stream.max_age_s) // 2:
            return (
                f"no newer transform {edge_label} has come for {gap_ns / MS:.0f} ms. Check its "
                f"publisher. A fixed one belongs on {_get_static_topic(self._stream.topic)}."
            )
        behind_ns = max(edge.oldest_ns for edge in self._chain.dynamic_edges) - stalest.newest_ns
        if behind_ns > 0:
            return (
                f"the transform {edge_label} is stamped {behind_ns / MS:.0f} ms before the others "
                "begin. Synchronize their publishers' clocks, or set `stamp: arrival`."
            )
        return ""

    def _get_lookup_error(self) -> str:
        stream, frames = self._stream, self._tree.frames
        static = _get_static_topic(stream.topic)
        if not frames:
            return ""
        for frame in (stream.frame, stream.child_frame):
            if frame not in frames:
                listed = sorted(get_close_matches(frame, frames, _MAX_LISTED_FRAMES, cutoff=0))
                omitted = len(frames) - len(listed)
                listing = ", ".join(listed) + (f" and {omitted} more" if omitted else "")
                return (
                    f"TF has no frame '{frame}'. It has {listing}. Correct the name, or check that "
                    f"{stream.topic} and {static} are both there."
                )
        frame_pair = f"'{stream.frame}' and '{stream.child_frame}'"
        if self._chain is None:
            roots = (
                f"'{self._tree.find_root(stream.frame)}' and "
                f"'{self._tree.find_root(stream.child_frame)}'"
            )
            return (
                f"TF does not connect {frame_pair}: their trees end at {roots}. Check that "
                f"{stream.topic} and {static} are both there."
            )
        return f"only static transforms lie between {frame_pair}. Name a frame that the arm moves."
