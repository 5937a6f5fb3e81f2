"""`./run` never mixes two sets of ROS libraries in one virtual environment."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def clone(tmp_path):
    for name in ("run", "setup.py", ".python-version"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "chronos_msgs", tmp_path / "chronos_msgs")
    return tmp_path


def create_environment(clone, directory, distro=""):
    """Create an environment that is marked ready, whose `chronos` prints `directory`."""
    (clone / directory / "bin").mkdir(parents=True)
    (clone / directory / "bin/chronos").write_text(f"#!/bin/sh\necho {directory}\n")
    (clone / directory / "bin/chronos").chmod(0o755)
    checksum = subprocess.check_output(
        "cat setup.py chronos_msgs/*/* | cksum", shell=True, cwd=clone
    )
    for extra in ("cpu", "sim") if distro else ("demo",):
        (clone / directory / f".ready-{extra}").write_text(f"{distro} {checksum.decode()}")


def run_script(clone, distro="", command="inspect"):
    """Run `./run` with an interpreter that fails, so that nothing is ever installed."""
    env = os.environ | {"ROS_DISTRO": distro, "PYTHON": "false"}
    return subprocess.run([clone / "run", command], env=env, capture_output=True, text=True)


def test_each_distribution_has_its_own_environment(clone):
    directories = {"": ".venv", "humble": ".venv-humble", "jazzy": ".venv-jazzy"}
    for distro, directory in directories.items():
        create_environment(clone, directory, distro)
    assert {
        distro: run_script(clone, distro).stdout.strip() for distro in directories
    } == directories
    assert "Python 3.10" in run_script(clone, "kilted").stderr
    assert "Python 3.10" in run_script(clone, command="convert").stderr


def test_plain_venv_of_a_distribution_is_used_only_with_that_distribution(clone):
    create_environment(clone, ".venv", "humble")
    assert run_script(clone, "humble").stdout == ".venv\n"
    assert "Python 3.10" in run_script(clone, "jazzy").stderr
    result = run_script(clone)
    assert result.returncode == 1 and "humble, which is not sourced" in result.stderr
    (clone / ".venv/lib/python3.10/site-packages/ros_rclpy-9.1.2.dist-info").mkdir(parents=True)
    assert "Python 3.10" in run_script(clone, "humble").stderr
    assert (clone / ".venv/bin/chronos").exists()


@pytest.mark.parametrize(
    ("version", "pins"),
    [("1.21.5", "numpy==1.* opencv-python-headless<4.12"), ("2.3.5", "numpy==2.*")],
)
def test_numpy_is_pinned_to_the_systems_major_version(clone, monkeypatch, version, pins):
    scripts = {
        "python": f'case "$*" in *numpy*) echo {version} ;; *sysconfig*) echo {clone} ;; esac',
        "pip": f'echo "$@" > {clone}/pip.txt',
        "chronos": "true",
        "apt-get": "true",
    }
    directory = clone / ".venv-distro/bin"
    directory.mkdir(parents=True)
    for name, script in scripts.items():
        (directory / name).write_text(f"#!/bin/sh\n{script}\n")
        (directory / name).chmod(0o755)
    (clone / "Python.h").touch()
    monkeypatch.setenv("PATH", str(directory), prepend=os.pathsep)
    result = run_script(clone, "distro")
    assert result.returncode == 0, result.stderr
    assert f"check {pins} -e" in (clone / "pip.txt").read_text()
