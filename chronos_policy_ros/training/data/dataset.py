"""Episodes on one timeline, and batches of requests sampled from them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from chronos_policy_ros.array_types import Array, Bools, Floats, Ints
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.data.decoding.decoded_bag import Series
from chronos_policy_ros.data.episodes.action_labels import LABEL_PERIOD_NS
from chronos_policy_ros.data.episodes.episode import Episode
from chronos_policy_ros.data.episodes.time_series import Track
from chronos_policy_ros.data.validation.episode_report import (
    EpisodeReview,
    TrainingSegments,
    filter_valid_times,
)
from chronos_policy_ros.parallel import map_parallel
from chronos_policy_ros.runtime.bundle.manifest import Manifest
from chronos_policy_ros.sensors.wrench import compute_resting_value
from chronos_policy_ros.timing.conditions import TimingCondition
from chronos_policy_ros.timing.history import SampleWindow, get_newest_capture_ns
from chronos_policy_ros.timing.units import SECOND
from chronos_policy_ros.training.data.temporal_randomization import sample_history

_EPISODE_NS = 2**46
_EPISODES_PER_WORKER = 64
_MAX_CORRECTION_WEIGHT = 20
"""With a larger weight, a model would overfit a few time steps."""


class RequestBatch(NamedTuple):
    windows: dict[str, SampleWindow]
    """A camera's values are image indices, for `TrainingDataset.load_images`."""
    request_ns: Ints
    first_action_ns: Ints
    actions: Floats


class _Tables:
    """Arrays that grow on disk, so that memory does not grow with the data."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._layouts: dict[str, tuple[np.dtype[np.generic], tuple[int, ...]]] = {}
        self.rows: dict[str, int] = defaultdict(int)
        directory.mkdir(parents=True)

    def append(self, name: str, rows: Array) -> None:
        self._layouts[name] = rows.dtype, rows.shape[1:]
        self.rows[name] += len(rows)
        with (self._directory / name).open("ab") as file:
            file.write(rows.tobytes())

    def map_arrays(self) -> dict[str, Array]:
        return {
            name: np.asarray(
                np.memmap(self._directory / name, dtype, "r", 0, (self.rows[name], *shape))
            )
            for name, (dtype, shape) in self._layouts.items()
        }


class TrainingDataset:
    def __init__(
        self,
        robot: Robot,
        episodes: Sequence[Episode],
        horizon_ns: int,
        directory: Path,
        *,
        check_labels: bool = True,
        correction_fraction: float = 0,
    ) -> None:
        """Index the episodes in `directory`. `horizon_ns` spans a request to its last action.

        About `correction_fraction` of the requests are sampled from corrections, if there are any.
        """
        self.robot = robot
        self._requested_correction_fraction = correction_fraction
        self.reviews: list[EpisodeReview] = []
        """One for every episode, used or not."""
        self.resting: dict[str, list[Floats]] = defaultdict(list)
        self.frame_ids: dict[str, set[str]] = defaultdict(set)
        self.wrapped: dict[str, set[int]] = defaultdict(set)
        self._series: dict[str, list[tuple[Series, int]]] = defaultdict(list)
        self.episode_count = 0
        tables = _Tables(directory)
        check = partial(filter_valid_times, robot, horizon_ns=horizon_ns, check_labels=check_labels)
        for review, segments in map_parallel(check, episodes, _EPISODES_PER_WORKER):
            self.reviews.append(review)
            if segments:
                self._add_episode(tables, segments)
        self._tables = tables.map_arrays()

    @property
    def duration_s(self) -> float:
        return len(self._tables["requests"]) * LABEL_PERIOD_NS / SECOND

    @property
    def corrections_s(self) -> float:
        return sum(review.corrections_s for review in self.reviews)

    @property
    def correction_fraction(self) -> float:
        """The fraction of the sampled requests that are corrections."""
        count, total = len(self._tables.get("corrections", ())), len(self._tables["requests"])
        weighted = _MAX_CORRECTION_WEIGHT * count
        max_fraction = weighted / (weighted + total - count)
        return max(min(self._requested_correction_fraction, max_fraction), count / total)

    def get_times(self, stream: str) -> tuple[Ints, Ints]:
        """Return the stream's capture and arrival times, in nanoseconds."""
        return self._tables[f"{stream}.capture"], self._tables[f"{stream}.arrival"]

    def get_values(self, stream: str) -> Floats:
        return self._tables[f"{stream}.values"]

    def load_images(self, camera: str, indices: Ints) -> Array:
        """Return the camera's images at `indices`, as [*indices.shape, H, W, 3]."""
        first_indices = self._tables[f"{camera}.bounds"][:, 0]
        episodes = np.searchsorted(first_indices, indices.ravel(), "right") - 1
        images = []
        for index, episode in zip(indices.ravel(), episodes, strict=True):
            series, first = self._series[camera][episode]
            row = first + int(index - first_indices[episode])
            images.append(series.read_values(row, row + 1)[0])
        return np.array(images).reshape(*indices.shape, *images[0].shape)

    def get_image_cache_key(self, camera: str) -> str:
        """Return a cache key that changes whenever `iter_images` does."""
        sources = [(str(series.stem), first) for series, first in self._series[camera]]
        return f"{sources} {self._tables[f'{camera}.bounds'].tolist()}"

    def iter_images(self, camera: str, batch_size: int) -> Iterator[tuple[int, Array]]:
        """Yield the episode index and up to `batch_size` images at a time, in order."""
        for episode, (series, first) in enumerate(self._series[camera]):
            low, high = self._tables[f"{camera}.bounds"][episode]
            end = first + high - low + 1
            for start in range(first, end, batch_size):
                yield episode, series.read_values(start, min(start + batch_size, end))

    def sample_batch(
        self,
        rng: np.random.Generator,
        size: int,
        manifest: Manifest,
        conditions: Sequence[TimingCondition],
        start_delay_ns: Ints,
    ) -> RequestBatch:
        """Sample `size` requests. Each samples one of `conditions`, and its timing from that."""
        request_ns = self.sample_request_times(rng, size) + rng.integers(LABEL_PERIOD_NS, size=size)
        return self.build_batch(request_ns, rng, manifest, conditions, start_delay_ns)

    def get_request_times(self, episode: int) -> Ints:
        """Return the valid request times of the used episode with index `episode`."""
        requests_ns: Ints = self._tables["requests"]
        episode_requests_ns: Ints = requests_ns[requests_ns // _EPISODE_NS == episode]
        return episode_requests_ns

    def is_request_time(self, times_ns: Ints) -> Bools:
        """Return whether a request may be drawn at each time of the label grid."""
        return np.isin(times_ns, self._tables["requests"])

    def build_batch(
        self,
        request_ns: Ints,
        rng: np.random.Generator,
        manifest: Manifest,
        conditions: Sequence[TimingCondition],
        start_delay_ns: Ints,
    ) -> RequestBatch:
        """Like `sample_batch`, for requests at the times `request_ns`."""
        tables, size = self._tables, len(request_ns)
        episode, condition = request_ns // _EPISODE_NS, rng.integers(len(conditions), size=size)
        max_delay_s = np.array([c.max_delivery_delay_s for c in conditions])[condition]
        in_step = np.array([c.in_step for c in conditions])[condition]
        if in_step.any():
            image_arrival_ns = self._get_latest_arrival_ns(next(iter(manifest.cameras)), request_ns)
            request_ns = np.where(in_step, image_arrival_ns, request_ns)
        windows: dict[str, SampleWindow] = {}

        def sample_window(name: str, end_ns: Ints | None) -> None:
            stream = self.robot.streams[name]
            rates_hz = np.array([c.get_rate_hz(stream.modality) for c in conditions], float)
            first, last = tables[f"{name}.bounds"][episode].T
            rows, valid = sample_history(
                rng,
                manifest.network.get_slot_count(name),
                self.get_times(name),
                (first, last),
                request_ns,
                rates_hz[condition],
                max_delay_s,
                manifest.get_spacing_ns(name),
                end_ns,
                in_step,
            )
            values = rows if stream.is_camera else self.get_values(name)[rows]
            windows[name] = SampleWindow(self.get_times(name)[0][rows], valid, values)

        for name in manifest.cameras:
            sample_window(name, None)
        image_ns = get_newest_capture_ns(windows, manifest.cameras)
        for name in manifest.streams:
            if name not in windows:
                sample_window(name, image_ns if manifest.is_aligned_to_image(name) else None)
        first_action_ns = (
            image_ns if manifest.schedule == "capture" else request_ns + start_delay_ns
        )
        actions = self.interpolate_actions(first_action_ns[:, None] + manifest.action_offsets_ns)
        return RequestBatch(windows, request_ns, first_action_ns, actions)

    def _get_latest_arrival_ns(self, stream: str, request_ns: Ints) -> Ints:
        """Return the arrival time of the newest sample that is available to each request."""
        arrival_ns = self.get_times(stream)[1]
        first, last = self._tables[f"{stream}.bounds"][request_ns // _EPISODE_NS].T
        newest = np.clip(np.searchsorted(arrival_ns, request_ns, "right") - 1, first, last)
        latest_ns: Ints = arrival_ns[newest]
        return latest_ns

    def interpolate_actions(self, times_ns: Ints) -> Floats:
        """Interpolate the actions at `times_ns`. After an episode's end its last action is held."""
        start_ns, first, last = np.moveaxis(
            self._tables["labelled"][times_ns // _EPISODE_NS], -1, 0
        )
        position = np.clip(first + (times_ns - start_ns) / LABEL_PERIOD_NS, first, last)
        row = position.astype(np.int64)
        before = self._tables["actions"][row]
        after = self._tables["actions"][np.minimum(row + 1, last)]
        actions: Floats = before + (position - row)[..., None] * (after - before)
        return actions

    def sample_request_times(self, rng: np.random.Generator, size: int) -> Ints:
        """Sample `size` request times, with corrections at `correction_fraction`."""
        request_ns: Ints = rng.choice(self._tables["requests"], size)
        corrections_ns = self._tables.get("corrections", ())
        if 0 < len(corrections_ns) < len(self._tables["requests"]):
            unweighted = len(corrections_ns) / len(self._tables["requests"])
            probability = (self.correction_fraction - unweighted) / (1 - unweighted)
            is_replaced = rng.random(size) < probability
            request_ns[is_replaced] = rng.choice(corrections_ns, is_replaced.sum())
        return request_ns

    def _add_episode(self, tables: _Tables, segments: TrainingSegments) -> None:
        tracks, labels, usable, corrections = segments
        start_ns = int(labels.times_ns[0])
        shift_ns = self.episode_count * _EPISODE_NS + _EPISODE_NS // 4 - start_ns
        first = tables.rows["actions"]
        tables.append("labelled", np.array([[start_ns + shift_ns, first, first + len(usable) - 1]]))
        tables.append("actions", labels.values)
        tables.append("requests", labels.times_ns[usable] + shift_ns)
        if corrections.any():
            tables.append("corrections", labels.times_ns[corrections] + shift_ns)
        for name in self.robot.observed_streams:
            self._add_stream(tables, name, tracks[name], start_ns, shift_ns)
        self.episode_count += 1

    def _add_stream(
        self, tables: _Tables, name: str, track: Track, start_ns: int, shift_ns: int
    ) -> None:
        stream, first = self.robot.streams[name], tables.rows[f"{name}.capture"]
        tables.append(f"{name}.bounds", np.array([[first, first + len(track.capture_ns) - 1]]))
        tables.append(f"{name}.capture", track.capture_ns + shift_ns)
        tables.append(f"{name}.arrival", track.arrival_ns + shift_ns)
        self.frame_ids[name].add(track.series.frame)
        self.wrapped[name].update(track.wrapped)
        if stream.is_camera:
            self._series[name].append((track.series, track.first_row))
            return
        values = track.read_values()
        if stream.modality == "force":
            self.resting[name].append(compute_resting_value(track.capture_ns, values, start_ns))
            if stream.tared:
                values -= self.resting[name][-1]
        tables.append(f"{name}.values", values)
