"""The Typer application with all commands, and the mapping of errors to exit messages."""

import os
import signal
import sys
from typing import Annotated

import typer

from chronos_policy_ros.cli import benchmark, control, convert, data, robot, simulation, train
from chronos_policy_ros.cli.common import Namespace
from chronos_policy_ros.cli.help import StagedCommandGroup
from chronos_policy_ros.errors import ChronosError, NodeEndedError, translate_os_errors
from chronos_policy_ros.ros.core.namespaces import (
    add_shared_ros_args,
    make_namespace_args,
    split_ros_args,
)

_EXTRAS = {
    **dict.fromkeys(("torch", "accelerate", "onnx", "onnxscript", "safetensors"), "train"),
    **dict.fromkeys(("huggingface_hub", "tensorboard", "transformers"), "train"),
    **dict.fromkeys(("rclpy", "mujoco"), "demo"),
    **dict.fromkeys(("av", "h5py", "imagecodecs", "numcodecs", "pyarrow", "zarr"), "convert"),
    "onnxruntime": "cpu",
    "pyqtgraph": "monitor",
}
app = typer.Typer(
    cls=StagedCommandGroup,
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for module in (simulation, robot, control, data, convert, train, benchmark):
    app.add_typer(module.app)


@app.callback()
def configure_network(
    sandbox: Annotated[
        int | None,
        typer.Option(envvar="CHRONOS_SANDBOX", help="Join the simulated robot with this number."),
    ] = None,
    namespace: Namespace = None,
) -> None:
    """Teach a ROS 2 arm by showing it, and run what it has learned."""
    from chronos_policy_ros.ros.bringup.sandbox import enter_sandbox, use_large_image_profile

    if sandbox is None:
        use_large_image_profile()
    else:
        enter_sandbox(sandbox)


def run() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        argv, ros_args = split_ros_args(sys.argv[1:])
        if namespace := os.environ.get("CHRONOS_NAMESPACE"):
            add_shared_ros_args(make_namespace_args(namespace))
        add_shared_ros_args(ros_args)
        with translate_os_errors():
            app(argv, prog_name="chronos")
    except NodeEndedError:
        sys.exit(1)
    except ChronosError as error:
        sys.exit(str(error))
    except ModuleNotFoundError as error:
        if error.name not in _EXTRAS:
            raise
        sys.exit(
            f"This needs {error.name}: `pip install 'chronos-policy-ros[{_EXTRAS[error.name]}]'`."
        )
