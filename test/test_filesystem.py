import os
import subprocess
import sys
from functools import partial

import pytest

from chronos_policy_ros import filesystem
from chronos_policy_ros.errors import ChronosError

KILLED_WRITER = """
import os, pathlib, signal, sys
from chronos_policy_ros import filesystem
directory = pathlib.Path(sys.argv[1])
with filesystem.lock_output_directory(directory):
    with filesystem.write_file_atomically(directory / "file") as path:
        path.write_text("partial")
        os.kill(os.getpid(), signal.SIGKILL)
"""


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_second_lock_is_refused_until_first_is_released(tmp_path):
    output_directory = tmp_path / "out"
    with (
        filesystem.lock_output_directory(output_directory),
        pytest.raises(ChronosError, match="Another command is writing"),
        filesystem.lock_output_directory(output_directory),
    ):
        pass
    with filesystem.lock_output_directory(output_directory):
        assert list_names(output_directory) == []


def test_failed_command_removes_only_the_empty_directory_that_it_created(tmp_path):
    (tmp_path / "existing").mkdir()
    for name in ("existing", "new"):
        with pytest.raises(KeyError), filesystem.lock_output_directory(tmp_path / name):
            raise KeyError
    assert list_names(tmp_path) == ["existing"]


def test_killed_process_releases_lock_and_only_its_temporary_directory_is_removed(tmp_path):
    user_names = [".draft-1", ".unfinished", "unfinished"]
    for name in user_names:
        (tmp_path / name).mkdir()
    subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path], check=False)
    assert len(list_names(tmp_path)) == len(user_names) + 1
    with filesystem.lock_output_directory(tmp_path):
        assert list_names(tmp_path) == user_names


def test_temporary_directory_in_use_is_not_stale(tmp_path):
    with filesystem.create_temporary_directory(tmp_path) as directory:
        filesystem.remove_stale_temporary_directories(tmp_path)
        assert directory.is_dir()
    assert list_names(tmp_path) == []


def test_file_is_replaced_only_on_success_and_keeps_mode_and_link(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.write_text("old")
    target.chmod(0o640)
    link.symlink_to(target)
    with pytest.raises(ZeroDivisionError), filesystem.write_file_atomically(link) as path:
        path.write_text("partial") / 0
    assert target.read_text() == "old"
    with filesystem.write_file_atomically(link) as path:
        path.write_text("new")
    assert (target.read_text(), target.stat().st_mode & 0o777) == ("new", 0o640)
    assert link.is_symlink()
    assert list_names(tmp_path) == ["link", "target"]


@pytest.mark.parametrize(
    "write",
    [
        filesystem.write_directory_atomically,
        partial(filesystem.stage_directory_entries, last="complete"),
    ],
)
def test_directory_entries_appear_only_on_success(tmp_path, write):
    with pytest.raises(ZeroDivisionError), write(tmp_path / "out") as directory:
        (directory / "partial").write_text("text") / 0
    with write(tmp_path / "out") as directory:
        (directory / "complete").touch()
        assert not (tmp_path / "out" / "complete").exists()
    assert list_names(tmp_path) == ["out"]
    assert list_names(tmp_path / "out") == ["complete"]


KILLED_WHILE_MOVING = """
import os, sys
from pathlib import Path
from chronos_policy_ros import filesystem

def replace_or_exit(source, target):
    if target.name == "last":
        if sys.argv[2] == "after":
            os.replace(source, target)
        os._exit(9)
    os.replace(source, target)

Path.replace = replace_or_exit
with filesystem.stage_directory_entries(Path(sys.argv[1]), "last") as staging:
    (staging / "episodes/first").mkdir(parents=True)
    for name in ("edited", "last", "weights"):
        (staging / name).touch()
"""


@pytest.mark.parametrize(
    ("kill_time", "expected"),
    [("before", {"edited"}), ("after", {"edited", "episodes", "last", "weights"})],
)
def test_lock_removes_only_unmodified_entries_of_partial_output(tmp_path, kill_time, expected):
    argv = [sys.executable, "-c", KILLED_WHILE_MOVING, tmp_path, kill_time]
    assert subprocess.run(argv, check=False).returncode == 9
    assert (tmp_path / "episodes/first").exists()
    os.utime(tmp_path / "edited", (0, 0))
    (tmp_path / "notes").touch()
    with filesystem.lock_output_directory(tmp_path):
        assert {path.name for path in tmp_path.iterdir()} == {*expected, "notes"}
