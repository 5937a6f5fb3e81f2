"""Read the metadata of a LeRobot checkpoint and its dataset without importing LeRobot."""

import os
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from chronos_policy_ros.errors import ChronosError

_CONFIG_FILE, _WEIGHTS_FILE = "config.json", "model.safetensors"
_PROCESSOR_FILES = ("policy_preprocessor.json", "policy_postprocessor.json")
_SUBDIRECTORIES = (".", "pretrained_model", "checkpoints/last/pretrained_model")
_MAX_BYTES = 2**20
_ModelT = TypeVar("_ModelT", bound=BaseModel)


class _Feature(BaseModel):
    type: str = ""
    shape: tuple[int, ...] = Field(min_length=1)
    names: Any = None

    @property
    def is_camera(self) -> bool:
        return self.type == "VISUAL" and len(self.shape) == 3

    @property
    def columns(self) -> list[str]:
        """The column names, without the `.pos` suffix of LeRobot's own robots."""
        names = self.names if isinstance(self.names, list) else []
        return [str(name).removesuffix(".pos") for name in names]


class _PolicyConfig(BaseModel):
    type: str
    n_obs_steps: int = Field(default=1, ge=1, le=64)
    chunk_size: int | None = None
    input_features: dict[str, _Feature]
    output_features: dict[str, _Feature]


class _DatasetInfo(BaseModel):
    fps: float = Field(ge=1, le=1000)
    features: dict[str, _Feature]


class _ProcessorStep(BaseModel):
    registry_name: str | None = None
    class_name: str = Field(default="", alias="class")


class _ProcessorConfig(BaseModel):
    steps: list[_ProcessorStep]


class _DatasetConfig(BaseModel):
    repo_id: Any = None
    root: Path | None = None


class _TrainConfig(BaseModel):
    dataset: _DatasetConfig


def find_checkpoint(directory: Path) -> Path | None:
    """Return the checkpoint in `directory`, which may also be that of a step or a training run."""
    candidates = (directory / name for name in _SUBDIRECTORIES)
    return next((path for path in candidates if (path / _CONFIG_FILE).is_file()), None)


class LerobotCheckpoint:
    """Construction raises if LeRobot could not load the checkpoint, or would run code from it."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory.resolve()
        self.config = _read_json(self.directory / _CONFIG_FILE, _PolicyConfig)
        if not (self.directory / _WEIGHTS_FILE).is_file():
            raise ChronosError(f"the checkpoint has no {_WEIGHTS_FILE}. Copy all of it again.")
        for name in _PROCESSOR_FILES:
            self._check_processor(self.directory / name)
        if self.config.n_obs_steps > 1 and self.config.type != "diffusion":
            raise ChronosError(
                f"the '{self.config.type:.80}' policy has n_obs_steps > 1, which is supported only "
                "for 'diffusion'. Wrap it in a Python class."
            )
        self.metadata_directory = self._find_dataset_metadata()
        """The training dataset's `meta` directory, if it exists on this host."""
        self.info = (
            _read_json(self.metadata_directory / "info.json", _DatasetInfo)
            if self.metadata_directory
            else None
        )

    def get_column_names(self, key: str) -> list[str]:
        """Return the dataset's column names for `key`, or an empty list if they are unknown."""
        feature = self.info.features.get(key) if self.info else None
        return feature.columns if feature else []

    def _check_processor(self, path: Path) -> None:
        if not path.is_file():
            raise ChronosError(
                f"the checkpoint has no {path.name}, which holds its normalization. If it is from "
                "before LeRobot 0.4, run LeRobot's migrate_policy_normalization on it."
            )
        for step in _read_json(path, _ProcessorConfig).steps:
            if not step.registry_name and not step.class_name.startswith("lerobot.processor."):
                raise ChronosError(
                    f"{path.name} would run '{step.class_name:.80}', which is not a LeRobot "
                    "step. If you trust it, load the checkpoint in a Python class."
                )

    def _find_dataset_metadata(self) -> Path | None:
        path = self.directory / "train_config.json"
        if not path.is_file():
            return None
        dataset = _read_json(path, _TrainConfig).dataset
        hub_home = Path(os.environ.get("HF_HOME") or "~/.cache/huggingface").expanduser()
        lerobot_home = Path(os.environ.get("HF_LEROBOT_HOME") or hub_home / "lerobot").expanduser()
        meta = (dataset.root or lerobot_home / str(dataset.repo_id)) / "meta"
        return meta if os.path.isfile(meta / "info.json") else None  # noqa: PTH113 - never raises


def _read_json(path: Path, model_class: type[_ModelT]) -> _ModelT:
    try:
        with path.open("rb") as file:
            return model_class.model_validate_json(file.read(_MAX_BYTES))
    except OSError as error:
        raise ChronosError(f"cannot read {path}: {error.strerror}.") from error
    except ValidationError as error:
        raise ChronosError(
            f"{path} is not a valid LeRobot file ({error.errors()[0]['msg']}). Copy it again."
        ) from error
