"""The stack for a real robot. It stays in shadow until /executor/start is called."""

from chronos_policy_ros.ros.bringup.launch_description import make_launch_description
from chronos_policy_ros.ros.bringup.processes import list_deployment_processes, parse_options
from chronos_policy_ros.ros.bringup.sandbox import use_large_image_profile

ARGUMENTS = {
    "config": (None, "The robot file"),
    "model": ("", "The bundle; role:=robot needs none"),
    "allow_policy": ("", "Policies that swap may load besides bundles, separated by commas"),
    "role": ("all", "all, or robot and server for two hosts"),
    "record": ("", "A directory in which each run is recorded as an episode"),
    "timing": ("none", "A timing condition to inject"),
}


def get_processes(arguments):
    use_large_image_profile()
    role = arguments.pop("role")
    return list_deployment_processes(parse_options(arguments), role)


def generate_launch_description():
    return make_launch_description(ARGUMENTS, get_processes)
