"""Train and evaluate on Push-T, with the demonstrations of Diffusion Policy (Chi et al. 2023).

    pip install gym-pusht 'pymunk<7'
    python examples/push_t.py pusht_cchi_v7_replay.zarr runs/push-t

A step whose result is already in the output directory is skipped.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
from gym_pusht.envs import PushTEnv

from chronos_policy_ros.runtime.api import Policy

STEP_NS = 100_000_000
STEPS = 300
STEPS_PER_REQUEST = 4
FIRST_SEED = 100_000


def run_chronos(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "chronos_policy_ros", *map(str, arguments)], check=True)


def run_episode(policy: Policy, seed: int) -> float:
    """Return an episode's maximum overlap, scaled so that 1 is a success: 95% of the goal."""
    world = PushTEnv(obs_type="pixels_agent_pos")
    observation, _ = world.reset(seed=seed)
    policy.reset()
    max_overlap = 0.0
    for step in range(STEPS):
        now_ns = step * STEP_NS
        policy.observe("camera_img", now_ns, observation["pixels"])
        policy.observe("arm", now_ns, observation["agent_pos"])
        if step % STEPS_PER_REQUEST == 0:
            chunk = policy.predict(now_ns)
        target = chunk.actions[np.searchsorted(chunk.times_ns, now_ns)]
        observation, overlap, succeeded, _, _ = world.step(target)
        max_overlap = max(max_overlap, overlap)
        if succeeded:
            break
    return max_overlap


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--episodes", type=int, default=200)
    arguments = parser.parse_args()
    data, model = arguments.output_directory / "data", arguments.output_directory / "model"
    if not data.exists():
        run_chronos("convert", arguments.dataset, "--out", data)
    if not (model / "manifest.json").exists():
        run_chronos("train", "--config", data / "robot.yaml", data / "takes", "--out", model)
    policy = Policy(model)
    seeds = range(FIRST_SEED, FIRST_SEED + arguments.episodes)
    overlaps = np.array([run_episode(policy, seed) for seed in seeds])
    print(f"Overlap {overlaps.mean():.3f}, success {np.mean(overlaps == 1):.1%}")


if __name__ == "__main__":
    main()
