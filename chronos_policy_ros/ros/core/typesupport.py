"""ROS interface types, from a sourced workspace or else built on first use."""

import ctypes
import fcntl
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from chronos_policy_ros import serialization
from chronos_policy_ros.console import stderr_console
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.paths import get_cache_directory, get_package_path


def load_interface_type(name: str) -> Any:
    """Return the class of an interface type such as `std_srvs/srv/Trigger`."""
    if name in serialization.OPTIONAL_DEFINITIONS:
        _require_optional_type(name)
    *module, class_name = name.split("/")
    return getattr(importlib.import_module(".".join(module)), class_name)


def warm_up_serializer(type_name: str) -> None:
    """Generate the type's serializer now, so that its first use does not delay a loop."""
    serialization.TYPESTORE.get_msgdef(type_name)


def require_ros() -> None:
    """Raise if rclpy is missing, and make `chronos_msgs` importable."""
    if importlib.util.find_spec("rclpy") is None:
        raise ChronosError(
            "This needs ROS 2. Source a distribution, or `pip install 'chronos-policy-ros[demo]'`."
        )
    # In a clone, the source directory imports as a namespace package with no origin.
    spec = importlib.util.find_spec("chronos_msgs")
    if spec is None or spec.origin is None:
        load_interfaces(build_messages())


def require_tf_messages() -> None:
    _require_optional_type(serialization.TRANSFORMS)


def _require_optional_type(name: str) -> None:
    """Make the package of a type in `OPTIONAL_DEFINITIONS` importable, even if it is not installed.

    The middleware matches types by name and fields, so a package with only that type suffices. Its
    sources go to the cache, where they cannot shadow the real package in a user's workspace.
    """
    package = name.partition("/")[0]
    if importlib.util.find_spec(package) is None:
        directory = build_messages().parent / package
        load_interfaces(build_interfaces(directory, lambda: _write_sources(name, directory)))


def build_messages() -> Path:
    """Build `chronos_msgs` for these sources and this Python, and return its install prefix."""
    sources = get_package_path("chronos_msgs")
    digest = hashlib.sha256(f"{sys.prefix} {os.environ.get('ROS_DISTRO')}".encode())
    for path in sorted(path for path in sources.rglob("*") if path.suffix not in ("", ".pyc")):
        digest.update(path.name.encode() + path.read_bytes())
    return build_interfaces(
        get_cache_directory("messages", digest.hexdigest()[:16]), lambda: sources
    )


def build_interfaces(directory: Path, get_sources: Callable[[], Path]) -> Path:
    """Build interface packages once in `directory`, and return their install prefix.

    `get_sources` returns the source directory. It is called only for a build, under its lock.
    """
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (directory / "done").exists():
            _run_colcon(get_sources(), directory)
            (directory / "done").touch()
    return directory / "install"


def load_interfaces(prefix: Path) -> None:
    """Make the packages of an install prefix importable in this process."""
    # The middleware opens these libraries by name, which succeeds once they are loaded.
    for library in sorted(prefix.glob("lib/*.so")):
        ctypes.CDLL(str(library))
    sys.path.append(str(next(prefix.rglob("msg/__init__.py")).parents[2]))


def _write_sources(type_name: str, directory: Path) -> Path:
    package, _, relative_path = type_name.partition("/")
    definition = serialization.OPTIONAL_DEFINITIONS[type_name]
    dependency = definition.partition("/")[0]
    sources = directory / "sources"
    (sources / "msg").mkdir(parents=True, exist_ok=True)
    (sources / f"{relative_path}.msg").write_text(definition)
    for name in ("CMakeLists.txt", "package.xml"):
        text = get_package_path("chronos_msgs", name).read_text()
        text = text.replace("chronos_msgs", package).replace("action_msgs", dependency)
        (sources / name).write_text(text)
    return sources


def _run_colcon(sources: Path, directory: Path) -> None:
    env = dict(os.environ)
    for name, path in (
        ("PATH", Path(sys.executable).parent),
        ("AMENT_PREFIX_PATH", sys.prefix),
        ("CMAKE_PREFIX_PATH", sys.prefix),
    ):
        env[name] = os.pathsep.join(filter(None, [str(path), env.get(name)]))
    tools = ("colcon", "cmake", "make", "c++")
    if missing := [tool for tool in tools if not shutil.which(tool, path=env["PATH"])]:
        raise ChronosError(
            f"Building ROS messages needs {', '.join(missing)}. On Debian or Ubuntu: "
            "`apt install build-essential cmake python3-dev`, and `pip install colcon-ros`."
        )
    stderr_console.print("Building ROS messages. This happens once and takes about a minute.")
    # An interrupted build leaves a CMake cache, which may name the sources of another clone.
    command = ["colcon", "build", "--merge-install", "--cmake-clean-cache"]
    command += ["--base-paths", str(sources), "--cmake-args"]
    command += [
        f"-DPython3_EXECUTABLE={sys.executable}",
        f"-DCMAKE_INSTALL_RPATH={directory}/install/lib",
    ]
    with (directory / "build.log").open("w") as log:
        result = subprocess.run(command, cwd=directory, env=env, stdout=log, stderr=log)
    if result.returncode:
        raise ChronosError(f"Building ROS messages failed. See {log.name}.")
    shutil.rmtree(directory / "build")
