"""Running one node from its command line: `NAME key=value... [--ros-args ...]`."""

import gc
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from chronos_policy_ros.errors import ChronosError, translate_os_errors
from chronos_policy_ros.parallel import terminate_with_parent
from chronos_policy_ros.ros.bringup.sandbox import use_large_image_profile


def run_executable() -> None:
    """The entry point of the executables NAME_node, for `ros2 run` and launch files."""
    use_large_image_profile()
    name = Path(sys.argv[0]).name.removesuffix("_node")
    run_node("chronos_policy_ros.ros.nodes", [name, *sys.argv[1:]])


def run_node(package: str, command: Sequence[str]) -> None:
    """Run the node named by `command[0]`, whose module is in `package`."""
    terminate_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    # Imports create many objects and no garbage.
    gc.disable()
    try:
        with translate_os_errors():
            succeeded = _import_and_run(package, command[0], command[1:])
    except ChronosError as error:
        sys.exit(str(error))
    sys.exit(0 if succeeded else 1)


def _import_and_run(package: str, name: str, argv: Sequence[str]) -> bool:
    from chronos_policy_ros.ros.core.namespaces import split_ros_args
    from chronos_policy_ros.ros.core.node_handle import NodeHandle
    from chronos_policy_ros.ros.core.parameters import declare_options

    node_args, ros_args = split_ros_args(argv)
    arguments = {
        key: value for key, _, value in (argument.partition("=") for argument in node_args)
    }
    module_name = name.partition("__")[0]
    module = importlib.import_module(f"{package}.{module_name}")
    gc.freeze()
    gc.enable()
    with NodeHandle(name.replace("__", "_"), ros_args) as connection:
        connection.stop_on_signals()
        try:
            with translate_os_errors():
                module.main(connection, declare_options(connection, module_name, arguments))
        except ChronosError as error:
            connection.log.error(str(error))
            return False
    return True
