"""Commands for a stack that is running."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from chronos_policy_ros.cli.common import Json, Namespace, OptionalConfig, Speed, print_result
from chronos_policy_ros.console import stderr_console
from chronos_policy_ros.errors import ChronosError

if TYPE_CHECKING:
    from chronos_policy_ros.ros.client.service_client import ServiceClient

app = typer.Typer()


@contextmanager
def _connect() -> Iterator["ServiceClient"]:
    from chronos_policy_ros.ros.client.service_client import ServiceClient
    from chronos_policy_ros.ros.core.node_handle import NodeHandle

    with NodeHandle(f"_chronos_{os.getpid()}") as node:
        # A server drops its response unless it discovers this new node within 0.1 s, and Fast DDS
        # can take 0.33 s to open a shared memory port.
        yield ServiceClient(node, settle_s=0.5)


def _call(service: str, **fields: Any) -> str:
    with _connect() as client:
        return client.call(service, **fields)


def _print_message(as_json: bool, message: str) -> None:
    print_result(as_json, {"message": message}, message)


@app.command()
def start(speed: Speed = 1, as_json: Json = False, namespace: Namespace = None) -> None:
    """Let the policy move the arm."""
    _print_message(as_json, _call("start") if speed == 1 else _call("start_at_speed", speed=speed))


@app.command()
def stop(as_json: Json = False, namespace: Namespace = None) -> None:
    """Bring the arm to rest. This is no emergency stop."""
    # `cli.main` has already tried the quicker way, which reaches only this host.
    _print_message(as_json, _call("stop"))


@app.command()
def home(
    episodes: Annotated[
        list[Path] | None, typer.Argument(help="Go to where these episodes began. Needs --config.")
    ] = None,
    config: OptionalConfig = None,
    as_json: Json = False,
    namespace: Namespace = None,
) -> None:
    """Move the arm straight to its starting pose. Ctrl-C stops it."""
    pose = _compute_home(episodes, config) if episodes else None
    with _connect() as client:
        client.discover("stop")
        try:
            _print_message(
                as_json, client.call("home_at", home=pose) if pose else client.call("home")
            )
        except KeyboardInterrupt:
            client.call("stop")
            raise


def _compute_home(episodes: list[Path], config: Path | None) -> list[float]:
    from chronos_policy_ros.config.file import load_robot
    from chronos_policy_ros.data.decoding.cache import use_cache
    from chronos_policy_ros.data.episodes.home_pose import select_home_pose
    from chronos_policy_ros.data.episodes.selection import load_episodes

    if config is None:
        raise ChronosError("A robot file says how episodes are read. Add --config.")
    robot = load_robot(config)
    with use_cache():
        return select_home_pose(robot, load_episodes(robot, episodes))


@app.command()
def take_over(as_json: Json = False, namespace: Namespace = None) -> None:
    """Let the operator's device move the arm."""
    _print_message(as_json, _call("take_over"))


@app.command()
def hand_back(as_json: Json = False, namespace: Namespace = None) -> None:
    """Give the arm back to the policy, or stop if the policy was not driving."""
    _print_message(as_json, _call("hand_back"))


@app.command()
def confirm_pose(as_json: Json = False, namespace: Namespace = None) -> None:
    """Accept the measured pose after it has jumped. The next run starts there."""
    _print_message(as_json, _call("confirm_pose"))


@app.command()
def mark(
    word: Annotated[Literal["success", "discard"], typer.Argument(help="What to mark it as.")],
    as_json: Json = False,
    namespace: Namespace = None,
) -> None:
    """Mark the running or the last demonstration as a success, or discard it."""
    _print_message(as_json, _call(word))


@app.command()
def swap(
    model: Annotated[Path, typer.Option(help="The new model, on the policy server's host.")],
    timing: Annotated[str, typer.Option(help="A timing condition to inject from now on.")] = "",
    as_json: Json = False,
    namespace: Namespace = None,
) -> None:
    """Load another model between runs. If it fails its checks, the old one stays."""
    # The server may have been started in another directory.
    path = model.absolute() if model.exists() else model
    _print_message(as_json, _call("swap", model=str(path), timing=timing))


@app.command()
def keys(speed: Speed = 1, namespace: Namespace = None) -> None:
    """Run, take over, home and mark episodes with single keys."""
    from chronos_policy_ros.keys import KeyReader
    from chronos_policy_ros.ros.client.service_client import ARM_HELP, ARM_KEYS, KeyboardClient
    from chronos_policy_ros.ros.core.node_handle import NodeHandle

    services = ARM_KEYS | {"r": "start_at_speed", " ": "stop", "s": "success", "d": "discard"}
    with NodeHandle(f"_chronos_{os.getpid()}") as node, KeyReader() as keyboard:
        client = KeyboardClient(node, services, stderr_console.print, speed)
        stderr_console.print(
            f"r runs the policy, {ARM_HELP}, as does Space. s marks the episode a success, d "
            "discards it. q quits, and stops nothing."
        )
        while not keyboard.at_eof and (key := keyboard.read_key(0.1)) != "q":
            client.on_key(key)
