"""Options and output that the commands share."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from chronos_policy_ros.console import stderr_console, stdout_console
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.filesystem import write_file_atomically
from chronos_policy_ros.ros.core.namespaces import add_shared_ros_args, make_namespace_args


def _use_namespace(namespace: str | None) -> None:
    if namespace is not None:
        add_shared_ros_args(make_namespace_args(namespace))


def _validate_speed(speed: float) -> float:
    from chronos_policy_ros.timing.time_scaling import validate_speed

    return validate_speed(speed)


Namespace = Annotated[
    str | None,
    typer.Option("--namespace", callback=_use_namespace, help="The stack's ROS namespace."),
]
"""Every node of the command gets it, so the command need not pass it on."""
Config = Annotated[Path, typer.Option("--config", help="The robot file.")]
OptionalConfig = Annotated[Path | None, typer.Option("--config", help="The robot file.")]
OptionalModel = Annotated[
    Path | None, typer.Option("--model", help="A model's directory, or another policy.")
]
Out = Annotated[Path, typer.Option("--out", help="The output directory.")]
SettingOverrides = Annotated[
    list[str] | None, typer.Option("--set", help="A setting as key=value. Repeat it for each.")
]
BagsArgument = Annotated[list[Path], typer.Argument(help="Bags, or directories of bags.")]
BagArgument = Annotated[Path, typer.Argument(help="A bag.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Task = Annotated[
    str, typer.Option(help="conveyor, conveyor-varying, conveyor-flawless, pivoting, cup or peg.")
]
Timing = Annotated[
    str, typer.Option(help="nominal, small, wide, delay100, delay200, combined, perturbed or none.")
]
Speed = Annotated[
    float,
    typer.Option(
        callback=_validate_speed, help="How many times as fast as demonstrated: 0.25 to 2."
    ),
]
Episodes = Annotated[int, typer.Option(min=1, max=100_000, help="How many times to do the task.")]
Seed = Annotated[int, typer.Option(min=0, max=10**8, help="The first episode's seed.")]
SimConfigOption = Annotated[
    str, typer.Option("--rig", help="Such as camera_hz=30,camera_delay_s=0.15. See the manual.")
]


def print_result(as_json: bool, fields: Mapping[str, Any], *items: Any) -> None:
    """Print `items` as text. With `as_json` they go to stderr, and `fields` to stdout."""
    for item in items:
        (stderr_console if as_json else stdout_console).print(item)
    if as_json:
        print(json.dumps(fields, default=str))


def write_html_page(path: Path, html: str) -> None:
    if path.exists() and path.suffix not in (".html", ".htm"):
        raise ChronosError(f"{path} exists and is not an HTML page. Name another file.")
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_text(html, encoding="utf-8")
