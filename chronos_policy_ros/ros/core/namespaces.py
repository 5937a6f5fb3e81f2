"""The namespace and the other ROS arguments that a command passes to all of its nodes."""

from collections.abc import Sequence

from chronos_policy_ros.errors import ChronosError

ROS_ARGS = "--ros-args"
_MAX_LENGTH = 100
_shared_args: list[str] = []


def validate_namespace(namespace: str) -> str:
    """Return the namespace with a leading slash, or "/" for none."""
    parts = namespace.removeprefix("/").removesuffix("/")
    valid = all(part.isascii() and part.isidentifier() for part in parts.split("/"))
    if len(parts) > _MAX_LENGTH or (parts and not valid):
        raise ChronosError(
            f"{namespace!r:.80} is no ROS namespace. Write up to {_MAX_LENGTH} letters, digits "
            "and _, beginning with a letter, such as left or cell/left."
        )
    return f"/{parts}"


def make_namespace_args(namespace: str) -> list[str]:
    return [ROS_ARGS, "-r", f"__ns:={validate_namespace(namespace)}"]


def split_ros_args(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split `argv` into the program's arguments and the ROS arguments."""
    index = argv.index(ROS_ARGS) if ROS_ARGS in argv else len(argv)
    return list(argv[:index]), list(argv[index:])


def add_shared_ros_args(argv: Sequence[str]) -> None:
    """Pass `argv` to every node that this process creates or starts, overriding earlier ones."""
    if any(argument.startswith(("__node:=", "__name:=")) for argument in argv):
        raise ChronosError(
            "A `chronos` command names its nodes itself. Remove `__node:=`, or give a namespace."
        )
    for argument in argv:
        if argument.startswith("__ns:="):
            validate_namespace(argument.removeprefix("__ns:="))
    # Of several rules for one name, ROS applies the first.
    _shared_args[:0] = argv


def get_shared_ros_args() -> list[str]:
    return list(_shared_args)


def prefix_namespace(namespace: str, name: str) -> str:
    """Return `name`, such as /executor/start, prefixed with `namespace`."""
    return f"{namespace.rstrip('/')}/{name.lstrip('/')}"
