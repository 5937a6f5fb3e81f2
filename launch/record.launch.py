"""The recorder, driven by its services or by markers, and the nodes that it needs."""

from chronos_policy_ros.ros.bringup.launch_description import make_launch_description
from chronos_policy_ros.ros.bringup.processes import (
    NodeProcess,
    list_recording_processes,
    parse_options,
)
from chronos_policy_ros.ros.bringup.sandbox import use_large_image_profile

ARGUMENTS = {
    "config": (None, "The robot file"),
    "out": (None, "The directory for episodes"),
}


def get_processes(arguments):
    use_large_image_profile()
    options = parse_options(arguments)
    return [*list_recording_processes(options), NodeProcess("recorder", options)]


def generate_launch_description():
    return make_launch_description(ARGUMENTS, get_processes)
