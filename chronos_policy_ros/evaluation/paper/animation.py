"""The README's animation: two bundles on the same episodes, side by side.

Run it with `python -m chronos_policy_ros.evaluation.paper.animation OUT.gif`.
"""

import sys
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from chronos_policy_ros.array_types import Array
from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.evaluation.rollout import Rollout
from chronos_policy_ros.evaluation.simulated_stack import RolloutConfig
from chronos_policy_ros.paths import get_package_path
from chronos_policy_ros.sim.config import get_task_robot_file

SEEDS = range(10, 14)
_MODELS = {"Index": "conveyor-index", "Chronos": "conveyor"}
_TICKS_PER_FRAME = 8
_FRAME_MS = 80
_MAX_FRAMES = 75
_PAUSE_FRAMES = 8


def _render_episode(label: str, model: str, seed: int) -> list[Array]:
    """Return one episode's captioned frames. The last caption has the termination reason."""
    robot = load_robot(get_task_robot_file("conveyor"))
    episode = Rollout(
        RolloutConfig("conveyor", robot, get_package_path("models", model), "combined"), seed
    )
    ticks = islice(episode.iter_ticks(), 0, None, _TICKS_PER_FRAME)
    frames = [episode.drivers.camera.render(episode.world.data) for _ in ticks][:_MAX_FRAMES]
    captions = [label] * (len(frames) - 1) + [f"{label}: {episode.outcome.reason}"]
    for frame, caption in zip(frames, captions, strict=True):
        cv2.putText(frame, caption, (6, 248), cv2.FONT_HERSHEY_SIMPLEX, 0.55, (255,) * 3)
    return frames


def write_animation(output_path: Path) -> None:
    images = []
    for seed in SEEDS:
        videos = [_render_episode(label, model, seed) for label, model in _MODELS.items()]
        for index in range(max(map(len, videos)) + _PAUSE_FRAMES):
            pair = np.hstack([video[min(index, len(video) - 1)] for video in videos])
            images.append(Image.fromarray(pair))
    palette = images[0].quantize(64, Image.Quantize.MAXCOVERAGE)
    first, *rest = (image.quantize(palette=palette, dither=Image.Dither.NONE) for image in images)
    first.save(output_path, save_all=True, append_images=rest, duration=_FRAME_MS, loop=0)


if __name__ == "__main__":
    write_animation(Path(sys.argv[1]))
