"""The robot file and the bundle of the benchmarks."""

import shutil
from pathlib import Path

from ruamel.yaml import YAML

from chronos_policy_ros.runtime.bundle.bundle import MANIFEST, SCENES, Bundle
from chronos_policy_ros.sim.config import get_task_robot_file


def write_benchmark_robot_file(
    directory: Path, stream_type: str = "image", *, cropped: bool = True, lean: bool = False
) -> Path:
    """Write the Conveyor robot file with a 500 Hz controller, force input and a second camera.

    With `lean`, neither the force input nor the second camera is added.
    """
    yaml = YAML()
    data = yaml.load(get_task_robot_file("conveyor"))
    streams = data["streams"]
    streams["camera"]["type"] = stream_type
    if not cropped:
        del streams["camera"]["crop"]
    if not lean:
        streams["second"] = {"type": stream_type, "topic": "/second/image_raw"}
        streams["wrench"]["observe"] = True
    data["arms"]["arm"]["controller"]["rate_hz"] = 500
    yaml.dump(data, directory / "robot.yaml")
    return directory / "robot.yaml"


def copy_without_view_checks(model: Path, directory: Path) -> Path:
    """Copy a bundle without its resolution and scene checks, which would reject noise images."""
    if not (model / MANIFEST).exists():
        return model
    manifest = Bundle.open(model).manifest
    streams = dict(manifest.streams)
    for name in manifest.cameras:
        config = streams[name].config.model_copy(update={"resolution": None})
        streams[name] = streams[name].model_copy(update={"config": config, "frame": ""})
    copy = shutil.copytree(model, directory / "model", ignore=shutil.ignore_patterns(SCENES))
    (copy / MANIFEST).write_text(manifest.model_copy(update={"streams": streams}).model_dump_json())
    return copy
