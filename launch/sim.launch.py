"""The simulated robot and the whole stack, in a ROS domain of their own on this machine."""

from chronos_policy_ros.ros.bringup.launch_description import make_launch_description
from chronos_policy_ros.ros.bringup.sandbox import enter_sandbox
from chronos_policy_ros.sim.processes import make_sim_options, make_sim_process, make_sim_processes

ARGUMENTS = {
    "task": ("conveyor", "One of the simulated tasks, such as conveyor, pivoting, cup or peg"),
    "model": ("", "A bundle, in place of the task's shipped one"),
    "config": ("", "A robot file, in place of the task's shipped one"),
    "timing": ("nominal", "The timing condition to inject"),
    "look": ("usual", "usual, or another-day: different lighting, camera pose and distractors"),
    "rig": ("", "The simulated hardware's rates and delays, such as camera_hz=30"),
    "episodes": ("0", "Shut down after this many; 0 means no limit"),
    "seed": ("0", "The first episode's seed"),
}


def get_processes(arguments):
    options = make_sim_options(**arguments)
    processes = [*make_sim_processes(options), make_sim_process("episodes", options)]
    print(f"To watch: chronos --sandbox {enter_sandbox()} monitor")
    return processes


def generate_launch_description():
    return make_launch_description(ARGUMENTS, get_processes)
