"""A blind comparison of bundles and timing conditions, saved after every trial."""

import random
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from pydantic import ValidationError, model_validator

from chronos_policy_ros.config.base import Section, check_version
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.filesystem import write_file_atomically
from chronos_policy_ros.monitor.confidence_interval import compute_wilson_interval

VERSION = 1
_FILE_NAME = "trials.json"
POLICY_HOLDS = ("force", "not_following", "bad_action", "policy_ahead")
"""Holds that the policy causes. Any other is a fault of the stack, and its trial is repeated."""
Grade = Literal["full", "partial", "failed", "fault"]


class TrialResult(Section):
    model: Path
    timing: str
    grade: Grade
    reason: str


class TrialScore(NamedTuple):
    model: str
    timing: str
    trials: int
    score: float | None
    interval: tuple[float, float]
    full: int
    partial: int
    failed: int
    stack_faults: int


class Trials(Section):
    version: int = VERSION
    order: tuple[tuple[Path, str], ...]
    results: tuple[TrialResult, ...] = ()

    @classmethod
    def open(
        cls, directory: Path, models: Sequence[Path], timings: Sequence[str], repeats: int
    ) -> "Trials":
        """Load or create the trials. Each shuffled round has every pair once, to balance drift."""
        # A policy that is not a file, such as a server's address, is kept verbatim.
        resolved = (model.resolve() if model.exists() else model for model in models)
        pairs = list(dict.fromkeys(product(resolved, timings)))
        if not (directory / _FILE_NAME).exists():
            rounds = (random.sample(pairs, len(pairs)) for _ in range(repeats))
            return cls(order=tuple(pair for shuffled in rounds for pair in shuffled))
        try:
            trials = cls.model_validate_json((directory / _FILE_NAME).read_bytes())
        except ValidationError as error:
            raise ChronosError(
                f"{directory / _FILE_NAME}: {error.errors()[0]['msg']}. Restore it."
            ) from error
        if sorted(trials.order) != sorted(pairs * repeats):
            raise ChronosError(
                f"{directory} holds trials of other models, timings or repeats. "
                "Repeat their command to resume them, or choose another --out."
            )
        return trials

    @property
    def graded_count(self) -> int:
        return sum(result.grade != "fault" for result in self.results)

    def record_result(self, directory: Path, grade: Grade, reason: str) -> "Trials":
        """Save the next trial's result in `directory`, and return the updated trials."""
        model, timing = self.order[self.graded_count]
        result = TrialResult(model=model, timing=timing, grade=grade, reason=reason)
        trials = self.model_copy(update={"results": (*self.results, result)})
        with write_file_atomically(directory / _FILE_NAME) as temporary_path:
            temporary_path.write_text(trials.model_dump_json(indent=1))
        return trials

    def compute_scores(self) -> list[TrialScore]:
        rows = []
        for model, timing in sorted(set(self.order)):
            grades = [r.grade for r in self.results if (r.model, r.timing) == (model, timing)]
            counts = [grades.count(grade) for grade in get_args(Grade)]
            full, partial, failed, _ = counts
            points, trials = full + partial / 2, full + partial + failed
            score = round(100 * points / trials, 1) if trials else None
            rows.append(
                TrialScore(
                    str(model),
                    timing,
                    trials,
                    score,
                    compute_wilson_interval(points, trials),
                    *counts,
                )
            )
        return rows

    @model_validator(mode="before")
    @classmethod
    def _check_version(cls, data: Any) -> Any:
        return check_version(data, "trials file", VERSION)
