"""Loading a simulated task by its name."""

from functools import cache, partial
from pkgutil import resolve_name

from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.sensors.camera.stream import ImageStream
from chronos_policy_ros.sim import tasks
from chronos_policy_ros.sim.config import (
    CAMERA_TOPIC,
    DEFAULT_LOOK,
    SimConfig,
    get_task_robot_file,
    validate_look,
)
from chronos_policy_ros.sim.drivers import SimDrivers
from chronos_policy_ros.sim.task import TaskSpec
from chronos_policy_ros.sim.visual_randomization import CropFractions, sample_visual_randomization
from chronos_policy_ros.sim.world import World


def load_task(name: str) -> TaskSpec:
    task: TaskSpec = resolve_name(f"{tasks.__name__}.{tasks.TASKS[name]}")
    return task


@cache
def get_simulator(
    task: str, sim_config: SimConfig, look: str = DEFAULT_LOOK
) -> tuple[World, SimDrivers]:
    """Return the task's world and its drivers, which are built once per process."""
    validate_look(look)
    world = load_task(task).world()
    if look == DEFAULT_LOOK:
        return world, SimDrivers(world, sim_config.image_size)
    sample_randomization = partial(
        sample_visual_randomization, world, load_task(task).scene_spec, _load_crop(task)
    )
    return world, SimDrivers(world, sim_config.image_size, sample_randomization)


def _load_crop(task: str) -> CropFractions:
    """Return the shipped robot file's crop, so that every model sees the same randomization."""
    side = SimConfig().image_side
    for stream in load_robot(get_task_robot_file(task)).streams.values():
        if isinstance(stream, ImageStream) and stream.topic == CAMERA_TOPIC and stream.crop:
            left, top, width, height = stream.crop
            return left / side, top / side, width / side, height / side
    return 0, 0, 1, 1
