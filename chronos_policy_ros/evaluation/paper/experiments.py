"""What `chronos reproduce` collects, trains and evaluates."""

from typing import NamedTuple

from chronos_policy_ros.config.robot import Schedule
from chronos_policy_ros.sim.config import DEFAULT_LOOK


class DatasetSpec(NamedTuple):
    episode_count: int
    camera_hz: float = 40
    """An integer multiple of the `nominal` rate that renders far fewer images than the default."""


class ModelRecipe(NamedTuple):
    task: str
    settings: str
    """Overrides of the default preset, as `key=value` separated by spaces."""
    encoder: str = ""
    """The name of the model whose image encoder initializes this one's."""
    robot: str = ""
    """The name of a shipped robot file to use instead of the task's."""
    parent: str = ""
    """The name of the model to fine-tune, on corrections of its runs under degraded timing."""


class ExperimentRow(NamedTuple):
    """One row of a table: a model, and how it is evaluated."""

    label: str
    model: str
    episodes: dict[str, int]
    """The episode count for each timing condition."""
    paper: bool = False
    schedule: Schedule | None = None
    mask_force: bool = False
    unlimited: bool = False
    """Whether the speed, acceleration and force limits are raised so that they never bind."""
    look: str = DEFAULT_LOOK
    published: tuple[float, ...] = ()
    """The paper's success rate in percent for each timing condition."""


_FRAGILITY_LABELS = {
    "conveyor-flawless": "No disturbances or aim errors in the demonstrations",
    "conveyor-waiting": "And the operator waits for the cube",
    "conveyor-stiff": "And the arm lags by 25 ms, not 80",
}
DEMONSTRATIONS = {
    "conveyor": DatasetSpec(800),
    "conveyor-varying": DatasetSpec(500),
    "pivoting": DatasetSpec(300),
    "cup": DatasetSpec(300),
    "peg": DatasetSpec(300),
    **dict.fromkeys(_FRAGILITY_LABELS, DatasetSpec(300, camera_hz=20)),
}

CORRECTED_S = 400
"""The total duration of the operator's corrections for a fine-tuned model."""

_NO_TRENDS = "trends=false"
_BAD_TIMING = "timing=recorded,wide,wide hide_old_frames=0"
_SMALL = "encoder_share=0 dim=64 held_out=0 uses=2"
"""A small network on a frozen encoder, which trains in minutes."""
_PAPER = f"{_SMALL} steps=2000 {_NO_TRENDS} history=latest forces_per_token=1 hide_old_frames=0"
_FIXED = f"{_PAPER} timing=synchronous max_start_delay_s=0"
_RANDOM = f"{_PAPER} timing=paper max_start_delay_s=0.1"
_INDEX = "positional_encoding=index schedule=request"
_METHODS = {
    "index": f"{_FIXED} {_INDEX}",
    "index-random": f"{_RANDOM} {_INDEX}",
    "rope": _FIXED,
    "addtime": f"{_RANDOM} positional_encoding=addtime",
    "paper": _RANDOM,
}
_TIMED = f"{_SMALL} steps=3000 {_BAD_TIMING} hide_old_states=0.3"
# A chunk that starts at an old image's capture time needs a longer horizon to end as late.
_MATCHED = f"{_TIMED} positional_encoding=index schedule=capture horizon=24"
_TIME_ENCODINGS = {
    "timed": ("Chronos", _TIMED),
    "timed-again": ("Chronos, second seed", f"{_TIMED} seed=1"),
    "matched": ("Matched index", _MATCHED),
    "matched-again": ("Matched index, second seed", f"{_MATCHED} seed=1"),
}
_ACTIONS = {"conveyor": "Absolute poses", "conveyor-relative": "Relative poses"}
_SHORT = f"encoder_share=0 steps=2000 {_NO_TRENDS}"
_CACHED = "encoder_share=0 held_out=0 uses=1"
_DEFAULT = "conveyor-default"
_HUE_ENCODER = "conveyor-encoder"
_UNCORRECTED = "conveyor-uncorrected"
MODELS = {
    **{task: ModelRecipe(task, _NO_TRENDS) for task in ("pivoting", "cup", "peg")},
    _DEFAULT: ModelRecipe("conveyor", _NO_TRENDS),
    _HUE_ENCODER: ModelRecipe("conveyor", "hues=8 steps=2500 dim=64 held_out=0"),
    _UNCORRECTED: ModelRecipe(
        "conveyor", f"{_CACHED} steps=7000 {_BAD_TIMING} hide_old_states=0.3", _HUE_ENCODER
    ),
    "conveyor": ModelRecipe(
        "conveyor", f"{_CACHED} steps=6000 correction_share=0.3", parent=_UNCORRECTED
    ),
    "conveyor-matched": ModelRecipe("conveyor", _MATCHED, _DEFAULT),
    **{
        f"{task}-{suffix}": ModelRecipe(task, settings, encoder)
        for task, encoder in (("cup", "cup"), ("conveyor-varying", _HUE_ENCODER))
        for suffix, (_, settings) in _TIME_ENCODINGS.items()
    },
    "cup-rotary": ModelRecipe("cup", f"{_TIMED} {_NO_TRENDS}", "cup"),
    **{f"{file}-short": ModelRecipe("conveyor", _SHORT, _DEFAULT, file) for file in _ACTIONS},
    **{
        f"{task}-{method}": ModelRecipe(task, settings, encoder)
        for task, encoder in (("conveyor", _DEFAULT), ("pivoting", "pivoting"))
        for method, settings in _METHODS.items()
    },
    **{
        f"{task}-index": ModelRecipe(task, _METHODS["index"], _DEFAULT)
        for task in _FRAGILITY_LABELS
    },
}

_SIM_TIMINGS = ("nominal", "delay200", "combined")
_HARDWARE_TIMINGS = ("nominal", "perturbed")
_PUBLISHED = {
    "conveyor": [
        (73.1, 1.8, 0.0),
        (53.6, 19.6, 0.2),
        (79.8, 69.3, 10.7),
        (85.8, 71.8, 7.8),
        (82.0, 76.4, 32.7),
    ],
    "pivoting": [
        (61.6, 51.3, 19.6),
        (29.8, 22.0, 8.9),
        (60.9, 46.2, 4.2),
        (50.4, 40.0, 16.7),
        (69.3, 60.2, 38.4),
    ],
}


def _make_shipped_rows(
    task: str, timings: tuple[str, ...], episode_count: int
) -> list[ExperimentRow]:
    rows = [
        ExperimentRow("Chronos", task, dict.fromkeys(timings, episode_count)),
        ExperimentRow("Chronos, another day", task, {"nominal": 100}, look="another-day"),
    ]
    if task in ("pivoting", "peg"):
        rows.append(ExperimentRow("Chronos, force masked", task, {"nominal": 40}, mask_force=True))
    return rows


def _make_encoding_rows(task: str, *other_timings: str) -> list[ExperimentRow]:
    """Return one row per variant. `combined` is the main comparison, so it has most episodes."""
    episodes = dict.fromkeys(other_timings, 50) | {"combined": 200}
    return [
        ExperimentRow(label, f"{task}-{suffix}", episodes)
        for suffix, (label, _) in _TIME_ENCODINGS.items()
    ]


def _make_fragility_rows() -> list[ExperimentRow]:
    episodes = dict.fromkeys(("nominal", "delay200"), 60)
    rows = [
        ExperimentRow(label, f"{task}-index", episodes, schedule="arrival")
        for task, label in {"conveyor": "Our Conveyor", **_FRAGILITY_LABELS}.items()
    ]
    unlimited = rows[-1]._replace(label="And no limits", unlimited=True)
    return [*rows, unlimited, unlimited._replace(label="And the paper's protocol", paper=True)]


def _make_ablation_rows(task: str) -> list[ExperimentRow]:
    index, randomized, rope, addtime, chronos = _PUBLISHED[task]
    rows: list[tuple[str, str, Schedule | None, tuple[float, ...]]] = [
        ("Index, played from arrival", "index", "arrival", index),
        ("Index, stale actions dropped", "index", None, ()),
        ("Index, Real-Time Chunking", "index", "rtc", ()),
        ("Index + randomization", "index-random", "arrival", randomized),
        ("RoPE, no randomization", "rope", None, rope),
        ("AddTime + randomization", "addtime", None, addtime),
        ("Chronos", "paper", None, chronos),
    ]
    episodes = dict.fromkeys(_SIM_TIMINGS, 50)
    return [
        ExperimentRow(label, f"{task}-{method}", episodes, True, schedule, published=published)
        for label, method, schedule, published in rows
    ]


TABLES = {
    "Conveyor": [
        *_make_shipped_rows("conveyor", _SIM_TIMINGS, 200),
        ExperimentRow("Before its corrections", _UNCORRECTED, dict.fromkeys(_SIM_TIMINGS, 200)),
        ExperimentRow(
            "Defaults, without trends", _DEFAULT, dict.fromkeys(("delay200", "combined"), 200)
        ),
        ExperimentRow(
            "Matched index", "conveyor-matched", dict.fromkeys(("nominal", "combined"), 100)
        ),
        ExperimentRow("Index", "conveyor-index", dict.fromkeys(("nominal", "combined"), 100)),
    ],
    "Pivoting": _make_shipped_rows("pivoting", _SIM_TIMINGS, 100),
    "Cup": _make_shipped_rows("cup", _HARDWARE_TIMINGS, 200),
    "Peg": _make_shipped_rows("peg", _HARDWARE_TIMINGS, 200),
    "Kinds of action, on Conveyor": [
        ExperimentRow(label, f"{file}-short", {"nominal": 100}) for file, label in _ACTIONS.items()
    ],
    "Time in the network, on Cup": [
        *_make_encoding_rows("cup", *_HARDWARE_TIMINGS),
        ExperimentRow("Chronos without trends", "cup-rotary", {"combined": 200}),
    ],
    "Time in the network, on a varying belt": _make_encoding_rows(
        "conveyor-varying", "nominal", "delay200"
    ),
    "What makes an index policy fragile": _make_fragility_rows(),
    "Conveyor, the paper's protocol": _make_ablation_rows("conveyor"),
    "Pivoting, the paper's protocol": _make_ablation_rows("pivoting"),
}
