"""Benchmark of the trainer, with its data loader, on synthetic episodes and random encoders."""

import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch

from chronos_policy_ros import serialization
from chronos_policy_ros.benchmarks.paper_model import IMAGE_SIDE_PX, RANDOM_ENCODERS
from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.data.decoding.decoded_bag import decode_bag
from chronos_policy_ros.data.episodes.episode import split_episodes
from chronos_policy_ros.data.rosbag.reader import find_single_bag
from chronos_policy_ros.data.rosbag.writer import BagWriter
from chronos_policy_ros.model.policy import PolicyNetwork, build_encoders
from chronos_policy_ros.timing.units import SIMULATED_EPOCH_NS, to_ns
from chronos_policy_ros.training.config import TrainingConfig
from chronos_policy_ros.training.data.split import split_train_validation
from chronos_policy_ros.training.manifest_builder import build_manifest
from chronos_policy_ros.training.progress import Progress
from chronos_policy_ros.training.train import create_accelerator
from chronos_policy_ros.training.trainer import Trainer

_DEFAULT_SIDE_PX = 96
_STATE_HZ = 90
_STATES_PER_FRAME = 3
_ACTUATION_LAG_S = 0.05
_MAX_TIMED_S = 45
_UTILIZATION_PERIOD_S = 0.2


class TrainingReport(NamedTuple):
    examples_per_s: float
    """The batch size times the steps per second. The `small` preset uses an example in 4 steps."""
    utilization_percent: float
    """The share of the time in which the GPU ran a kernel."""
    steps: int
    batch: int
    warmup_s: float
    """The duration of the steps before the timed ones, which includes compilation."""


def create_trainer(settings: TrainingConfig, directory: Path, duration_s: float = 10) -> Trainer:
    """Return a trainer for one episode of `duration_s`, which is written into `directory`."""
    side_px = _DEFAULT_SIDE_PX if settings.encoder == "landmarks" else IMAGE_SIDE_PX
    robot_file = _write_robot_file(directory, side_px)
    _write_episode(directory / "episode", robot_file, side_px, duration_s)
    robot = load_robot(robot_file)
    episodes = split_episodes(decode_bag(robot, find_single_bag(directory / "episode"), directory))
    dataset, _ = split_train_validation(robot, episodes, settings, directory / "tables")
    torch.manual_seed(settings.seed)
    encoder_shape = RANDOM_ENCODERS[settings.encoder]
    encoders = build_encoders(encoder_shape, [(side_px, side_px)])
    manifest = build_manifest(dataset, settings, encoder_shape, encoders[0])
    policy = PolicyNetwork(manifest.network, encoders)
    return Trainer(create_accelerator(settings), policy, dataset, manifest, settings, directory)


def measure_steps(
    steps: Iterator[Progress],
    batch_size: int,
    timed_steps: range,
    get_utilization_percent: Callable[[], float],
    get_time_s: Callable[[], float] = time.monotonic,
) -> TrainingReport:
    """Time the `timed_steps` of a trainer's `steps`, or as many as fit in `_MAX_TIMED_S`."""
    warmup_start_s = get_time_s()
    next(progress for progress in steps if progress.steps >= timed_steps.start)
    start_s = sampled_s = get_time_s()
    utilizations = []
    for progress in steps:
        now_s = get_time_s()
        is_last = progress.steps >= timed_steps.stop or now_s - start_s >= _MAX_TIMED_S
        if is_last or now_s - sampled_s >= _UTILIZATION_PERIOD_S:
            utilizations.append(get_utilization_percent())
            sampled_s = now_s
        if is_last:
            break
    step_count = progress.steps - timed_steps.start
    return TrainingReport(
        examples_per_s=round(batch_size * step_count / (now_s - start_s), 1),
        utilization_percent=round(mean(utilizations)),
        steps=int(step_count),
        batch=batch_size,
        warmup_s=round(start_s - warmup_start_s, 1),
    )


def _write_robot_file(directory: Path, side_px: int) -> Path:
    streams = {
        "camera": {"type": "image", "topic": "/camera", "size": [side_px, side_px]},
        "pose": {"type": "pose", "topic": "/pose"},
    }
    arm = {
        "action": "pose",
        "state": "pose",
        "controller": {"preset": "pose_topic", "topic": "/target", "frame": "base"},
        "limits": {"workspace_m": {axis: [-1, 1] for axis in "xyz"}},
    }
    path = directory / "robot.yaml"
    path.write_text(json.dumps({"version": 1, "streams": streams, "arms": {"arm": arm}}))
    return path


def _write_episode(directory: Path, robot_file: Path, side_px: int, duration_s: float) -> None:
    """Write an arm that tracks a smooth path, and a 30 Hz camera with random smooth images."""
    rng = np.random.default_rng(0)

    def make_pose_message(stamp_ns: int, time_s: float) -> object:
        position_m = 0.3 + 0.1 * np.sin(time_s * np.array([1.2, 1.6, 0.9]))
        return serialization.make_pose_message(stamp_ns, "base", np.r_[position_m, 0, 0, 0, 1])

    with BagWriter(directory, robot_file) as bag:
        for tick in range(round(duration_s * _STATE_HZ)):
            time_s = tick / _STATE_HZ
            now_ns = SIMULATED_EPOCH_NS + to_ns(time_s)
            messages: dict[str, Any] = {
                "/target": make_pose_message(now_ns, time_s),
                "/pose": make_pose_message(now_ns, time_s - _ACTUATION_LAG_S),
            }
            if tick % _STATES_PER_FRAME == 0:
                pixels = cv2.resize(
                    rng.integers(256, size=(8, 8, 3), dtype=np.uint8), (side_px, side_px)
                )
                messages["/camera"] = serialization.make_image_message(now_ns, "camera", pixels)
            for topic, message in messages.items():
                bag.write(topic, message.__msgtype__, now_ns, serialization.serialize(message))
