import signal
import sys
from pathlib import Path

import pytest

from chronos_policy_ros.cli import app
from chronos_policy_ros.errors import ChronosError, translate_os_errors
from chronos_policy_ros.filesystem import lock_output_directory
from chronos_policy_ros.paths import get_package_path
from chronos_policy_ros.ros.bringup.processes import NodeOptions
from fixtures.support import CONVEYOR


def write_to_full_disk(*_):
    Path("/dev/full").write_text("data")


def write_through_native_library():
    try:
        write_to_full_disk()
    except OSError:
        raise RuntimeError("unexpected pos 64 vs 0") from None


@pytest.mark.parametrize("write", [write_to_full_disk, write_through_native_library])
def test_full_disk_is_one_error(write):
    with pytest.raises(ChronosError, match="No space left"), translate_os_errors():
        write()


def test_other_errors_keep_their_traceback():
    with pytest.raises(ConnectionError), translate_os_errors():
        raise ConnectionError


def test_command_exits_with_one_line_on_a_full_disk(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["chronos", "inspect", "bag"])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    monkeypatch.setattr("chronos_policy_ros.data.rosbag.reader.find_bags", write_to_full_disk)
    with pytest.raises(SystemExit, match=r"^Cannot write a file: No space left[^\n]*$"):
        app.run()


def test_missing_package_file_is_named():
    with pytest.raises(ChronosError, match=r"Missing\.msg is missing\. Install the package"):
        get_package_path("chronos_msgs", "msg", "Missing.msg")


def test_second_recorder_on_one_output_directory_is_refused(connection, tmp_path):
    from chronos_policy_ros.ros.nodes import recorder

    with lock_output_directory(tmp_path), pytest.raises(ChronosError, match="Another command"):
        recorder.main(connection, NodeOptions(config=CONVEYOR, out=tmp_path))
