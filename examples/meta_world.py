"""Train and evaluate on a Meta-World task (Yu et al. 2019), from scripted demonstrations.

    pip install metaworld
    MUJOCO_GL=osmesa python examples/meta_world.py pick-place runs/pick-place

Meta-World pins an older MuJoCo, so it needs a separate environment, with Python 3.13 or older.
A step whose result is already in the output directory is skipped.
"""

import argparse
import subprocess
import sys
import warnings
from itertools import count, islice
from pathlib import Path

import mujoco
import numpy as np
import zarr
from metaworld.env_dict import ALL_V3_ENVIRONMENTS
from metaworld.policies import ENV_POLICY_MAP

from chronos_policy_ros.runtime.api import Policy

STEP_NS = 50_000_000
STEPS = 300
STEPS_PER_REQUEST = 6
STEPS_AFTER_SUCCESS = 8
DEMONSTRATIONS = 50
FIRST_UNSEEN_SEED = 100_000
IMAGE_SIDE = 128
CLOSED_BELOW = 0.75
CAMERAS = {"corner": "corner3", "wrist": "gripperPOV"}


class MetaWorldScene:
    """A task that accepts absolute targets: the hand's position, and its opening from 0 to 1."""

    def __init__(self, task: str) -> None:
        self.world = ALL_V3_ENVIRONMENTS[f"{task}-v3"]()
        # Every reset randomizes the objects and the goal. Only the expert observes their positions.
        self.world._set_task_called = self.world.seeded_rand_vec = True
        self.world._freeze_rand_vec = self.world._partially_observable = False
        del self.world.sawyer_observation_space
        self._renderer = mujoco.Renderer(self.world.model, IMAGE_SIDE, IMAGE_SIDE)
        for effect in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
            self._renderer.scene.flags[effect] = False

    def close(self) -> None:
        self._renderer.close()

    def reset(self, seed: int, *, randomize: bool = False) -> None:
        """With `randomize`, change the brightness and colour, and shift the fixed camera."""
        self.world.seed(seed)
        self.state, _ = self.world.reset()
        mujoco.mj_forward(self.world.model, self.world.data)  # Updates the rendered goal.
        self._gain, self._shift = np.ones(3), np.zeros(2, int)
        if randomize:
            rng = np.random.default_rng(seed)
            self._gain = rng.uniform(0.75, 1.25) * rng.uniform(0.9, 1.1, 3)
            self._shift = np.round(rng.uniform(-0.03, 0.03, 2) * IMAGE_SIDE).astype(int)

    def render(self, camera: str) -> np.ndarray:
        self._renderer.update_scene(self.world.data, CAMERAS[camera])
        pixels = self._renderer.render()
        if camera == "corner":
            rows, columns = (np.arange(IMAGE_SIDE) + self._shift[:, None]).clip(0, IMAGE_SIDE - 1)
            pixels = pixels[rows][:, columns]
        return (pixels * self._gain).clip(0, 255).astype(np.uint8)

    def step(self, target: np.ndarray) -> bool:
        """Advance one step toward `target`, and return whether the task has succeeded."""
        motion = (target[:3] - self.world.data.mocap_pos[0]) / self.world.action_scale
        grip = 1.0 if target[3] < CLOSED_BELOW else 0.0
        self.state, _, _, _, info = self.world.step(np.append(motion, grip).clip(-1, 1))
        return bool(info["success"])


def record_demonstration(
    scene: MetaWorldScene, task: str, cameras: list[str], seed: int
) -> list[dict] | None:
    """Return one row of data for each of the expert's steps, or None if the expert fails."""
    expert = ENV_POLICY_MAP[f"{task}-v3"]()
    scene.reset(seed)
    rows, steps_done = [], 0
    for _ in range(STEPS):
        action = expert.get_action(scene.state.copy()).clip(-1, 1)
        position = scene.world.data.mocap_pos[0] + action[:3] * scene.world.action_scale
        target = np.append(position, 0.0 if action[3] > 0 else 1.0)
        frames = {name: scene.render(name) for name in cameras}
        hand, opening = scene.state[:3].copy(), scene.state[3:4].copy()
        rows.append({"state": hand, "gripper": opening, "action": target, **frames})
        if scene.step(target) or steps_done:
            steps_done += 1
        if steps_done > STEPS_AFTER_SUCCESS:
            return rows
    return None


def collect_demonstrations(
    scene: MetaWorldScene, task: str, cameras: list[str], zarr_path: Path
) -> None:
    """Write the demonstrations in Diffusion Policy's Zarr layout."""
    # Select seeds without cameras first, which is cheap compared with rendering.
    seeds = (seed for seed in count() if record_demonstration(scene, task, [], seed))
    attempts = (record_demonstration(scene, task, cameras, seed) for seed in seeds)
    episodes = list(islice(filter(None, attempts), DEMONSTRATIONS))
    for key in episodes[0][0]:
        values = np.array([row[key] for rows in episodes for row in rows])
        chunks = (64, *values.shape[1:])
        zarr.create_array(zarr_path, name=f"data/{key}", data=values, chunks=chunks)
    ends = np.cumsum([len(rows) for rows in episodes])
    zarr.create_array(zarr_path, name="meta/episode_ends", data=ends)


def run_episode(
    scene: MetaWorldScene, policy: Policy, cameras: list[str], gripper_stream: str
) -> bool:
    policy.reset()
    for step in range(STEPS):
        now_ns = step * STEP_NS
        policy.observe("arm", now_ns, scene.state[:3])
        policy.observe(gripper_stream, now_ns, scene.state[3:4])
        if step % STEPS_PER_REQUEST == 0:
            for name in cameras:
                policy.observe(f"camera_{name}", now_ns, scene.render(name))
            chunk = policy.predict(now_ns)
        if scene.step(chunk.actions[np.searchsorted(chunk.times_ns, now_ns)]):
            return True
    return False


def run_chronos(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "chronos_policy_ros", *map(str, arguments)], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", help="Such as pick-place, peg-insert-side, box-close or hammer.")
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--cameras", nargs="+", choices=CAMERAS, default=list(CAMERAS))
    parser.add_argument("--episodes", type=int, default=50)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "Constant")  # The experts' actions exceed the bounds.
    directory = arguments.output_directory
    zarr_path, data, model = directory / "expert.zarr", directory / "data", directory / "model"
    scene = MetaWorldScene(arguments.task)
    if not zarr_path.exists():
        collect_demonstrations(scene, arguments.task, arguments.cameras, zarr_path)
    if not data.exists():
        run_chronos("convert", zarr_path, "--fps", 10**9 / STEP_NS, "--out", data)
    if not (model / "manifest.json").exists():
        run_chronos("train", "--config", data / "robot.yaml", data / "takes", "--out", model)
    policy, gripper_stream = Policy(model), "arm_gripper"
    # If the gripper command never changes, `convert` treats the opening as a separate sensor.
    if "sensor_arm_fingers" in (data / "robot.yaml").read_text():
        gripper_stream = "sensor_arm_fingers"
    for label, randomize in (("The same day", False), ("Another day", True)):
        successes = 0
        for index in range(arguments.episodes):
            scene.reset(FIRST_UNSEEN_SEED + index, randomize=randomize)
            successes += run_episode(scene, policy, arguments.cameras, gripper_stream)
        print(f"{label}: {successes} of {arguments.episodes}", flush=True)
    scene.close()


if __name__ == "__main__":
    main()
