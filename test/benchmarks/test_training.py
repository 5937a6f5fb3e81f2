"""The training part of `chronos bench gpu`, on the CPU."""

import math

from chronos_policy_ros.benchmarks.training import TrainingReport, create_trainer, measure_steps
from chronos_policy_ros.training.config import make_training_config
from chronos_policy_ros.training.progress import Progress


def measure_simulated_steps(step_s):
    """Measure steps 20 to 320 of batch size 8, after a first step that compiles for a minute."""
    clock_s = [0.0]

    def run_steps():
        clock_s[0] += 60
        for step in range(1, 640):
            clock_s[0] += step_s
            yield Progress(step, 1.0)

    def get_utilization_percent():
        return 90 if clock_s[0] > 60 + 20 * step_s else 0

    return measure_steps(
        run_steps(), 8, range(20, 320), get_utilization_percent, lambda: clock_s[0]
    )


def test_warmup_is_not_timed_and_slow_training_ends_early():
    assert measure_simulated_steps(0.125) == TrainingReport(64, 90, 300, 8, 62.5)
    assert measure_simulated_steps(1) == TrainingReport(8, 90, 45, 8, 80)


def test_synthetic_episode_trains_without_a_download(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    settings = make_training_config("small", ["steps=2", "batch=4", "layers=1"])
    losses = [progress.loss for progress in create_trainer(settings, tmp_path, 2).run_steps()]
    assert len(losses) == 2 and all(map(math.isfinite, losses))
