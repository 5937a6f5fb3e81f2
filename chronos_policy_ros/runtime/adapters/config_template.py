"""Generate a policy file template for a policy that does not declare its columns."""

from collections.abc import Mapping, Sequence

from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.runtime.adapters.feature_names import (
    get_action_names,
    get_state_streams,
    get_stream_columns,
)
from chronos_policy_ros.runtime.adapters.policy_config import VERSION, CameraMapping, PolicyFile

_DEFAULT_RATE_HZ = 30


def make_policy_file_error(
    cause: str,
    robot: Robot,
    model: str,
    cameras: Sequence[str],
    inputs: Mapping[str, Sequence[str]],
    actions: Sequence[str] = (),
    rate_hz: float | None = None,
) -> ChronosError:
    """Return an error whose message is `cause` and a policy file template.

    `cameras` are the policy's image keys, and `inputs` its other keys with their column names.
    Empty column lists default to the robot's columns.
    """
    stream_columns = get_stream_columns(robot)
    state_columns = [name for stream in get_state_streams(robot) for name in stream_columns[stream]]
    camera_streams = [name for name, stream in robot.observed_streams.items() if stream.is_camera]
    streams = camera_streams or ["camera"]
    camera_mappings = {}
    for index, key in enumerate(cameras):
        key_suffix = key.rpartition(".")[2]
        stream_name = key_suffix if key_suffix in streams else streams[index % len(streams)]
        camera_mappings[key] = CameraMapping(stream=stream_name)
    template = PolicyFile(
        version=VERSION,
        model=model,
        rate_hz=rate_hz or _DEFAULT_RATE_HZ,
        cameras=camera_mappings,
        inputs={key: tuple(names or state_columns) for key, names in inputs.items()},
        actions=tuple(actions or get_action_names(robot)),
    )
    return ChronosError(
        f"{cause} Save this template as policy.yaml, set its rate, keys, names and `units` to "
        "those used in training, and pass `--model policy.yaml`. The robot's actions are "
        f"{', '.join(get_action_names(robot))}.\n\n{template.text}"
    )
