"""The experiment that compares corrections with an equal duration of new demonstrations."""

import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.console import stderr_console
from chronos_policy_ros.data.decoding.cache import use_cache
from chronos_policy_ros.data.rosbag.reader import find_single_bag
from chronos_policy_ros.data.validation.episode_report import review_bag
from chronos_policy_ros.evaluation.rollout import evaluate
from chronos_policy_ros.evaluation.scripted_interventions import TASK, collect_corrections
from chronos_policy_ros.evaluation.simulated_stack import RolloutConfig, summarize_outcomes
from chronos_policy_ros.sim.collect import collect_demonstrations
from chronos_policy_ros.sim.config import SimConfig, get_task_robot_file
from chronos_policy_ros.training.config import TrainingConfig
from chronos_policy_ros.training.parent_bundle import make_finetuning_config, open_parent
from chronos_policy_ros.training.train import train_policy

DATA_SOURCES = ("corrections", "demonstrations")
# Above the seeds of the initial model's demonstrations.
_FRESH_SEED = 100_000


class CorrectionExperiment:
    """Each finished step's result is stored in `output_directory`, and the step is not repeated."""

    def __init__(
        self, model: Path, bags: Sequence[Path], output_directory: Path, sim_config: SimConfig
    ) -> None:
        self._robot = load_robot(get_task_robot_file(TASK))
        self._parent = open_parent(model, self._robot)
        self._bags, self._directory, self._sim_config = bags, output_directory, sim_config
        self._results_path = output_directory / "results.json"
        self.results: dict[str, Any] = {}
        if self._results_path.exists():
            self.results = json.loads(self._results_path.read_text())

    def run(self, seconds: float, episodes: int, overrides: Sequence[str]) -> None:
        # Corrections are never used for validation, so the new demonstrations must not be either.
        settings = make_finetuning_config(self._parent, ["held_out=0", *overrides])
        self._run_step("start_score", self._evaluate_model, self._parent.path, episodes)
        self._run_step("corrections", self._collect_corrections, seconds)
        total_s = self.results["corrections"]["seconds"]
        self._run_step("demonstrations", self._collect_demonstrations, total_s)
        for source in DATA_SOURCES:
            model = self._directory / f"{source}_model"
            self._run_step(f"{source}_training", self._train, source, model, settings)
            self._run_step(f"{source}_score", self._evaluate_model, model, episodes)

    def _run_step(self, name: str, step: Callable[..., dict[str, Any]], *arguments: Any) -> None:
        if name not in self.results:
            self.results[name] = step(*arguments)
            stderr_console.print(f"{name}: {self.results[name]}")
            self._directory.mkdir(parents=True, exist_ok=True)
            self._results_path.write_text(json.dumps(self.results, indent=1))

    def _collect_corrections(self, seconds: float) -> dict[str, Any]:
        """Collect corrections. Failed ones write no episode, but their duration is counted."""
        directory = self._directory / DATA_SOURCES[0]
        runs = collect_corrections(self._parent.path, seconds, directory, self._sim_config)
        return {
            "runs": len(runs),
            "takeovers": sum(run.duration_s > 0 for run in runs),
            "takes": sum(run.duration_s > 0 and run.success for run in runs),
            "seconds": round(sum(run.duration_s for run in runs), 2),
        }

    def _collect_demonstrations(self, seconds: float) -> dict[str, Any]:
        """Collect `seconds` of demonstrations, counting only commanded time, as for corrections."""
        directory, episode_count, total_s = self._directory / DATA_SOURCES[1], 0, 0.0
        while total_s < seconds:
            (bag,) = collect_demonstrations(
                TASK, 1, directory, _FRESH_SEED + episode_count, self._sim_config
            )
            with use_cache():
                total_s += sum(
                    review.usable_s for review in review_bag(self._robot, find_single_bag(bag))
                )
            episode_count += 1
        return {"takes": episode_count, "seconds": round(total_s, 2)}

    def _train(self, source: str, model: Path, settings: TrainingConfig) -> dict[str, Any]:
        start_s = time.monotonic()
        train_policy(
            self._robot, [*self._bags, self._directory / source], model, settings, self._parent
        )
        return {"steps": settings.steps, "wall_s": round(time.monotonic() - start_s)}

    def _evaluate_model(self, model: Path, episodes: int) -> dict[str, Any]:
        return summarize_outcomes(
            list(evaluate(RolloutConfig(TASK, self._robot, model), range(episodes)))
        )
