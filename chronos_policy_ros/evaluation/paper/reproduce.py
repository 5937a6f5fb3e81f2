"""Collect, train and evaluate for the tables. Existing results in the output are reused."""

import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

from chronos_policy_ros.config.base import suggest_choice
from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.console import stderr_console, track_progress
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.evaluation.paper.experiments import (
    CORRECTED_S,
    DEMONSTRATIONS,
    MODELS,
    TABLES,
    ExperimentRow,
    ModelRecipe,
)
from chronos_policy_ros.evaluation.rollout import evaluate
from chronos_policy_ros.evaluation.scripted_interventions import (
    DEGRADED_TIMING_INTERVENTIONS,
    collect_corrections,
)
from chronos_policy_ros.evaluation.simulated_stack import RolloutConfig
from chronos_policy_ros.paths import get_package_path
from chronos_policy_ros.runtime.bundle.bundle import MANIFEST
from chronos_policy_ros.sim.collect import collect_demonstrations
from chronos_policy_ros.sim.config import DEFAULT_LOOK, SimConfig, get_task_robot_file

CPU_TIMES_FILE = "times.jsonl"
"""One JSON line for each finished collection, training and cell, with its CPU time."""
_NONBINDING_LIMITS = {
    "speed_m_per_s": 10,
    "acceleration_m_per_s2": 1000,
    "distance_m": 1,
    "force_n": 5000,
    "torque_nm": 500,
}


def get_cell_path(output_directory: Path, row: ExperimentRow, timing: str) -> Path:
    parts = [row.model]
    if row.paper:
        parts.append("paper")
    if row.schedule:
        parts.append(row.schedule)
    if row.mask_force:
        parts.append("masked")
    if row.unlimited:
        parts.append("unlimited")
    if row.look != DEFAULT_LOOK:
        parts.append(row.look)
    parts.append(str(row.episodes[timing]))
    return output_directory / "cells" / f"{'.'.join(parts)}.{timing}.json"


def evaluate_tables(output_directory: Path, models: Sequence[str] = ()) -> None:
    """Evaluate the missing cells in the rows of `models`, or in all rows if it is empty."""
    for name in models:
        if name not in MODELS:
            raise ChronosError(f"Unknown model '{name}'. {suggest_choice(name, list(MODELS))}")
    for row in chain.from_iterable(TABLES.values()):
        if models and row.model not in models:
            continue
        for timing in row.episodes:
            path = get_cell_path(output_directory, row, timing)
            if not path.exists():
                _evaluate_cell(output_directory, row, timing, path)


def _evaluate_cell(output_directory: Path, row: ExperimentRow, timing: str, path: Path) -> None:
    model = MODELS[row.model]
    robot = _load_model_robot(model).with_schedule(row.schedule)
    if row.unlimited:
        robot = _remove_limits(robot)
    bundle = _ensure_model(output_directory, row.model)
    config = RolloutConfig(model.task, robot, bundle, timing, row.paper, row.mask_force, row.look)
    label = f"{row.model}, {row.label}, {timing}"
    episodes = row.episodes[timing]
    with _log_cpu_time(output_directory, "evaluating", path.stem):
        outcomes = list(track_progress(evaluate(config, range(episodes)), label, episodes))
    successes = sum(outcome.success for outcome in outcomes)
    stderr_console.print(f"{label}: {successes} of {episodes}")
    cell = {
        "episodes": episodes,
        "successes": successes,
        "reasons": [outcome.reason for outcome in outcomes],
    }
    path.parent.mkdir(exist_ok=True)
    path.with_suffix(".new").write_text(json.dumps(cell))
    path.with_suffix(".new").replace(path)


@contextmanager
def _log_cpu_time(output_directory: Path, stage: str, name: str) -> Iterator[None]:
    start_s = _get_cpu_time_s()
    yield
    core_s = _get_cpu_time_s() - start_s
    with (output_directory / CPU_TIMES_FILE).open("a") as file:
        print(json.dumps({"stage": stage, "name": name, "core_s": round(core_s)}), file=file)


def _get_cpu_time_s() -> float:
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def _remove_limits(robot: Robot) -> Robot:
    arms = {
        name: arm.model_copy(update={"limits": arm.limits.model_copy(update=_NONBINDING_LIMITS)})
        for name, arm in robot.arms.items()
    }
    return robot.model_copy(update={"arms": arms})


def _load_model_robot(model: ModelRecipe) -> Robot:
    if model.robot:
        return load_robot(get_package_path("config", f"{model.robot}.yaml"))
    return load_robot(get_task_robot_file(model.task))


def _ensure_model(output_directory: Path, name: str) -> Path:
    """Return the model's bundle path, after training it and its dependencies if it is missing."""
    model, bundle_path = MODELS[name], output_directory / "models" / name
    if (bundle_path / MANIFEST).exists():
        return bundle_path
    from chronos_policy_ros.training.config import make_training_config
    from chronos_policy_ros.training.parent_bundle import make_finetuning_config, open_parent
    from chronos_policy_ros.training.train import train_policy

    overrides = model.settings.split()
    if model.encoder:
        overrides.append(f"pretrained={_ensure_model(output_directory, model.encoder)}")
    robot, bags = _load_model_robot(model), [_ensure_demonstrations(output_directory, model.task)]
    if model.parent:
        parent = open_parent(_ensure_model(output_directory, model.parent), robot)
        settings = make_finetuning_config(parent, overrides)
        bags.append(_ensure_corrections(output_directory, model.parent))
    else:
        parent, settings = None, make_training_config("small", overrides)
    with _log_cpu_time(output_directory, "training", name):
        train_policy(robot, bags, bundle_path, settings, parent)
    return bundle_path


def _ensure_demonstrations(output_directory: Path, task: str) -> Path:
    dataset_path = output_directory / "data" / task
    episode_count, camera_hz = DEMONSTRATIONS[task]
    if not dataset_path.exists():
        with _create_dataset(output_directory, dataset_path) as temporary_path:
            bags = collect_demonstrations(
                task, episode_count, temporary_path, 0, SimConfig(camera_hz=camera_hz)
            )
            list(track_progress(bags, f"Collecting {task}", episode_count))
    return dataset_path


def _ensure_corrections(output_directory: Path, name: str) -> Path:
    dataset_path = output_directory / "data" / f"{name}-corrections"
    sim_config = SimConfig(camera_hz=DEMONSTRATIONS[MODELS[name].task].camera_hz)
    if not dataset_path.exists():
        stderr_console.print(f"Correcting {name} for {CORRECTED_S} s.")
        with _create_dataset(output_directory, dataset_path) as temporary_path:
            model = output_directory / "models" / name
            collect_corrections(
                model, CORRECTED_S, temporary_path, sim_config, DEGRADED_TIMING_INTERVENTIONS
            )
    return dataset_path


@contextmanager
def _create_dataset(output_directory: Path, dataset_path: Path) -> Iterator[Path]:
    """Yield a temporary directory, which is renamed to `dataset_path` once it is complete."""
    temporary_path = dataset_path.with_name(f".{dataset_path.name}")
    shutil.rmtree(temporary_path, ignore_errors=True)
    with _log_cpu_time(output_directory, "collecting", dataset_path.name):
        yield temporary_path
    temporary_path.rename(dataset_path)
