import pytest

from chronos_policy_ros.config.file import load_robot, update_robot_file
from chronos_policy_ros.data.decoding.command_reader import create_teleop_readers
from chronos_policy_ros.errors import ChronosError
from fixtures.support import CONVEYOR, ROOT, edit_robot_file

TEXT = CONVEYOR.read_text()


@pytest.mark.parametrize("path", sorted(ROOT.glob("config/*.yaml")), ids=lambda path: path.name)
def test_shipped_files_load(path):
    assert load_robot(path).action_space.model_width >= 6


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.encode("utf-16"),
        TEXT.replace("spacing_s: 0.25", "spacing_s: 25e-2").encode(),
        TEXT.replace("spacing_s: 0.25", "spacing_s: '0.25'").encode(),
    ],
    ids=["byte-order mark", "CRLF", "UTF-16", "exponent", "quoted"],
)
def test_encoding_and_number_variants_load_identically(tmp_path, robot, content):
    (tmp_path / "robot.yaml").write_bytes(content)
    assert load_robot(tmp_path / "robot.yaml") == robot


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("  camera:", "\tcamera:", "spaces, not tabs"),
        ("version: 1", "version:\N{NO-BREAK SPACE}1", "no-break space"),
        ("version: 1", "```yaml\nversion: 1", "Markdown"),
        ("type: wrench", "type:", "streams.wrench: 'type' is missing"),
        ("    count: 3", "    count: 3\n    count: 4", "duplicate key"),
        ("speed_m_per_s", "sped_m_per_s", "Did you mean 'speed_m_per_s'"),
        ("force_n: 150", "force_n: .nan", "finite"),
        ("force_n: 150", "force_n: true", "expected a number"),
        ("force_n: 150", "force_n: 1,5", "valid number"),
        ("type: wrench", "type: wrnch", "streams.wrench: unknown type 'wrnch'. Choose from 'im"),
        ("    type: wrench\n", "", "streams.wrench: 'type' is missing"),
        ("    topic: wrench\n", "", "streams.wrench: 'topic' is missing"),
        ("    count: 3", "    count: 0", "streams.camera.count: Input should be greater"),
        ("    count: 3", "    cuont: 3", "streams.camera: unknown key 'cuont'. Did you mean"),
        ("version: 1", "version: 2", "Upgrade"),
        ("0.055, 0.138]", "0.055, 1]", "home: `quat_xyzw` has length"),
        ("position_m: [0.309, 0.24, 0.532]", "joints_rad: {a: 0}", "home: give `position_m`"),
        ("version: 1", "version: 1\ntakeover: {topic: pedal}", "no arm has an `operator`"),
        (
            "state: pose",
            "state: pose\n    operator: {commands: {topic: target_pose, type: a}}",
            "only the executor may",
        ),
        ("state: pose", "state: poses", "Did you mean 'pose'"),
        ("topic: wrench", "topic: /current_pose", "also named for pose"),
        ("x: [0.05, 0.6]", "x: [0.6, 0.05]", "not below"),
        ("version: 1", "version: " + "[" * 5000, "levels"),
        ("version: 1", "#" * 70_000, "KiB"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_file_gives_a_one_line_error(tmp_path, old, new, expected):
    (tmp_path / "robot.yaml").write_text(TEXT.replace(old, new))
    with pytest.raises(ChronosError, match=expected) as error:
        load_robot(tmp_path / "robot.yaml")
    assert "\n" not in str(error.value)


def test_workspace_is_required(tmp_path):
    with pytest.raises(ChronosError, match="workspace_m"):
        load_robot(edit_robot_file(tmp_path / "robot.yaml", {"arms.arm.limits.workspace_m": None}))


def test_teleop_device_must_publish_targets(tmp_path):
    twists = {"commands": {"topic": "leader", "type": "geometry_msgs/msg/TwistStamped"}}
    with pytest.raises(ChronosError, match="gives no pose to follow"):
        create_teleop_readers(
            load_robot(edit_robot_file(tmp_path / "robot.yaml", {"arms.arm.operator": twists}))
        )


def test_update_preserves_comments(tmp_path):
    (path := tmp_path / "robot.yaml").write_text(TEXT)
    update_robot_file(path, ("streams", "camera"), {"stamp_bias_s": 0.1})
    assert load_robot(path).streams["camera"].stamp_bias_s == 0.1
    assert "# converts one finger's position" in path.read_text()
