"""Convert each source format to episodes that decode correctly, and episodes to LeRobot."""

import json
import multiprocessing
import os
import resource
import shutil
import signal

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy.spatial.transform import Rotation
from typer.testing import CliRunner

from chronos_policy_ros import serialization
from chronos_policy_ros.cli.convert import app
from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.data.convert.output_directory import stage_output
from chronos_policy_ros.data.convert.schema.robot_schema import ConversionOptions
from chronos_policy_ros.data.convert.to_lerobot import convert_to_lerobot
from chronos_policy_ros.data.convert.to_rosbag import convert_to_rosbag
from chronos_policy_ros.data.decoding.decoded_bag import decode_bag
from chronos_policy_ros.data.episodes.episode import split_episodes
from chronos_policy_ros.data.episodes.prompt import read_prompt, write_prompt
from chronos_policy_ros.data.rosbag.reader import find_bags
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.execution.executor import Executor
from chronos_policy_ros.filesystem import lock_output_directory
from chronos_policy_ros.runtime.adapters.policy_config import load_policy_file
from fixtures import datasets, episode_bags
from fixtures.datasets import (
    ROWS,
    compute_deltas,
    delay_rows,
    generate_trajectory,
    make_close_commands,
    make_episode_images,
)
from fixtures.support import edit_robot_file

NAMES = dict.fromkeys(("observation.state", "action"), ("pan", "lift", "elbow", "gripper"))


def make_joint_episode(seed):
    commands = np.hstack([generate_trajectory(seed, 3), make_close_commands()])
    return {"observation.state": delay_rows(commands), "action": commands}


def load_tracks(output_directory):
    """Return each episode's time series as training receives them."""
    robot = load_robot(output_directory / "robot.yaml")
    recordings = [decode_bag(robot, bag) for bag in find_bags([output_directory / "takes"])]
    return [
        episode.load_tracks(robot)
        for recording in recordings
        for episode in split_episodes(recording)
    ]


def assert_images_match(track, episode):
    colours = track.read_values()[:, 40, 40].astype(int)
    errors = np.abs(colours - make_episode_images(episode)[:, 0, 0])
    # The red channel increases by 4 per row.
    assert errors.max() <= 8 and abs(np.mean(colours[:, 0] - 4 * np.arange(ROWS))) < 3


def list_episode_indices(output_directory):
    names = sorted(path.name for path in (output_directory / "takes").iterdir())
    return [int(name.removeprefix("episode_")) for name in names]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root = tmp_path_factory.mktemp("converted")
    source = datasets.write_lerobot(root / "in", "v3.0", [*map(make_joint_episode, (0, 1))], NAMES)
    result = CliRunner().invoke(app, [str(source), "--out", str(root / "out"), "--json"])
    assert json.loads(result.stdout).items() >= {"episodes": 2, "seconds": 11.8}.items()
    return root / "out"


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_lerobot_keeps_timestamps_and_skips_black_episode(tmp_path, version):
    stamps = np.cumsum(np.random.default_rng(0).uniform(0.05, 0.2, ROWS))
    episodes = [make_joint_episode(seed) for seed in range(3)]
    source = datasets.write_lerobot(tmp_path / "in", version, episodes, NAMES, stamps, black=[1])
    before = read_files(source)
    result = convert_to_rosbag(source, tmp_path / "out", ConversionOptions())
    assert read_files(source) == before
    assert list(result.skipped) == ["episode 1"] and "black" in result.skipped["episode 1"]
    assert result.seconds == pytest.approx(2 * np.ptp(stamps), abs=0.001)
    for index, tracks in zip((0, 2), load_tracks(tmp_path / "out"), strict=True):
        for name in ("camera_top", "camera_wrist", "arm"):
            times_ns = tracks[name].capture_ns
            np.testing.assert_allclose(
                (times_ns - times_ns[0]) / 1e9, stamps - stamps[0], atol=1e-6
            )
        assert_images_match(tracks["camera_top"], index)
        assert_images_match(tracks["camera_wrist"], index)
        commands = episodes[index]["action"][:, :3]
        np.testing.assert_allclose(tracks["arm.target"].read_values()[:ROWS], commands, atol=1e-6)


def test_episodes_with_missing_or_damaged_files_are_skipped(tmp_path):
    source = datasets.write_lerobot(
        tmp_path / "in", "v2.1", [*map(make_joint_episode, range(4))], NAMES
    )
    videos = sorted((source / "videos").rename(source / "video").glob("*/*.mp4"))
    videos[0].unlink()
    videos[1].write_text("version https://git-lfs.github.com/spec/v1")
    (source / "data/episode_000002.parquet").write_bytes(b"PAR1")
    result = convert_to_rosbag(source, tmp_path / "out", ConversionOptions())
    assert "missing" in result.skipped["episode 0"]
    assert "cannot be decoded" in result.skipped["episode 1"]
    assert "cannot be read" in result.skipped["episode 2"]
    assert [path.name for path in (tmp_path / "out/takes").iterdir()] == ["episode_000003"]


@pytest.mark.parametrize("codec", ["jpegxl", "jpeg2k"])
def test_a_zipped_umi_store_has_relative_poses_and_no_actions(tmp_path, codec):
    episode = {
        "robot0_eef_pos": generate_trajectory(0, 3, 0.02),
        "robot0_eef_rot_axis_angle": generate_trajectory(1, 3, 0.05),
        "robot0_gripper_width": 0.08 - 0.001 * np.arange(ROWS)[:, None],
        "robot0_demo_start_pose": np.ones((ROWS, 6)),
        "camera0_rgb": make_episode_images(0),
    }
    source = datasets.write_zarr(tmp_path / "in.zarr", [episode], codec, zipped=True)
    result = convert_to_rosbag(source, tmp_path / "out", ConversionOptions())
    assert result.seconds == pytest.approx(59 / 59.94, abs=0.001)
    assert "--fps" in result.decisions[0]
    robot = load_robot(tmp_path / "out/robot.yaml")
    assert list(robot.observed_streams) == ["camera_camera0_rgb", "robot0", "robot0_gripper"]
    assert robot.arms["robot0"].relative and robot.arms["robot0"].labels == "measured"
    (tracks,) = load_tracks(tmp_path / "out")
    assert_images_match(tracks["camera_camera0_rgb"], 0)
    rotation_vectors = Rotation.from_quat(tracks["robot0"].read_values()[:, 3:]).as_rotvec()
    np.testing.assert_allclose(rotation_vectors, episode["robot0_eef_rot_axis_angle"], atol=1e-9)


def test_replay_buffer_resamples_videos_and_detects_missing_chunks(tmp_path):
    stamps = 1.7e9 + np.arange(ROWS) / 10
    episodes = [
        {
            "robot_joint": delay_rows(generate_trajectory(0, 6)),
            "action": generate_trajectory(0, 6),
            "timestamp": stamps,
        }
    ] * 2
    store = datasets.write_zarr(tmp_path / "in/replay_buffer.zarr", episodes)
    for index in (0, 1):
        datasets.write_video(
            tmp_path / f"in/videos/{index}/0.mp4", make_episode_images(0).repeat(3, 0), 30
        )
    (store / "data/robot_joint/1.0").unlink()
    result = convert_to_rosbag(tmp_path / "in", tmp_path / "out", ConversionOptions())
    assert "missing" in result.skipped["episode 1"]
    (tracks,) = load_tracks(tmp_path / "out")
    assert tracks["arm"].capture_ns[0] == 17 * 10**17
    assert_images_match(tracks["camera_0"], 0)


def make_robomimic_episode():
    positions = generate_trajectory(0, 3, 0.05)
    return {
        "actions": np.hstack(
            [compute_deltas(positions) * 80, np.zeros((ROWS, 3)), 2 * make_close_commands() - 1]
        ),
        "robot0_eef_pos": positions,
        "robot0_eef_quat": np.tile([1.0, 0, 0, 0], (ROWS, 1)),
        "robot0_gripper_qpos": 0.04 * (1 - delay_rows(make_close_commands())) * (1, -1),
        "robot0_joint_pos": generate_trajectory(1, 7),
        "object": generate_trajectory(2, 10),
    }


def test_robomimic_excludes_object_state_and_reads_float_images(tmp_path):
    episode = make_robomimic_episode() | {
        "agentview_image": make_episode_images(0).transpose(0, 3, 1, 2) / 255
    }
    source = datasets.write_robomimic(tmp_path / "in.hdf5", [episode])
    result = convert_to_rosbag(source, tmp_path / "out", ConversionOptions())
    assert result.arms == {"robot0": {"action": "delta", "unit": "metres", "labels": "measured"}}
    robot = load_robot(tmp_path / "out/robot.yaml")
    assert list(robot.observed_streams) == ["camera_agentview_image", "robot0", "robot0_gripper"]
    (tracks,) = load_tracks(tmp_path / "out")
    assert_images_match(tracks["camera_agentview_image"], 0)
    np.testing.assert_allclose(
        tracks["robot0.width"].read_values()[[0, -1], 0], (0.08, 0), atol=1e-9
    )


def test_a_dataset_without_images_converts_both_ways(tmp_path):
    source = datasets.write_robomimic(tmp_path / "in.hdf5", [make_robomimic_episode()])
    result = convert_to_rosbag(source, tmp_path / "out", ConversionOptions())
    assert result.episodes == 1 and "training needs a camera" in result.decisions[-1]
    assert not load_robot(tmp_path / "out/robot.yaml").has_camera
    exported = convert_to_lerobot(tmp_path / "out/takes", tmp_path / "lerobot", None, None, "reach")
    assert exported.seconds == result.seconds


def test_robomimic_keeps_demo_numbers(tmp_path):
    source = datasets.write_robomimic(tmp_path / "in.hdf5", [make_robomimic_episode()] * 2)
    with h5py.File(source, "a") as file:
        file.move("data/demo_0", "data/demo_12")
    convert_to_rosbag(source, tmp_path / "out", ConversionOptions())
    assert list_episode_indices(tmp_path / "out") == [1, 12]


@pytest.mark.parametrize("compress", [False, True])
def test_aloha_files_give_two_arms_and_rgb_images(tmp_path, compress):
    grippers = generate_trajectory(2, 2, 0.2) + 0.5
    commands = np.insert(generate_trajectory(0, 12), [6, 12], grippers, axis=1)
    arrays = {"observations/qpos": delay_rows(commands), "action": commands}
    for index in (2, 10):
        path = tmp_path / f"in/episode_{index}.hdf5"
        datasets.write_aloha(path, arrays, make_episode_images(index % 3), compress)
    (tmp_path / "in/episode_0.hdf5").write_text("truncated")
    result = convert_to_rosbag(tmp_path / "in", tmp_path / "out", ConversionOptions())
    assert list(result.skipped) == ["episode_0.hdf5"]
    assert list_episode_indices(tmp_path / "out") == [2, 10]
    tracks = load_tracks(tmp_path / "out")[1]
    assert_images_match(tracks["camera_top"], 1)
    np.testing.assert_allclose(tracks["right.target"].read_values()[:ROWS], commands[:, 7:13])
    np.testing.assert_allclose(tracks["left_gripper"].read_values(), delay_rows(grippers)[:, :1])


def test_prompts_are_reported_selected_and_exported(tmp_path, converted):
    shutil.copytree(converted / "takes", tmp_path / "takes")
    assert read_prompt(tmp_path / "takes/episode_000000") == "wave"
    prompt = "pose le café: 'ici'\n# 2"
    write_prompt(tmp_path / "takes/episode_000001", prompt)
    convert_to_lerobot(tmp_path / "takes", tmp_path / "lerobot", None, None, "")
    table = pq.read_table(tmp_path / "lerobot/data/chunk-000/file-001.parquet")
    assert set(table["task_index"].to_pylist()) == {1}
    result = convert_to_rosbag(tmp_path / "lerobot", tmp_path / "all", ConversionOptions())
    assert any("2 tasks" in line and "--task" in line for line in result.decisions)
    convert_to_rosbag(tmp_path / "lerobot", tmp_path / "one", ConversionOptions(tasks=[prompt]))
    assert list_episode_indices(tmp_path / "one") == [1]
    assert read_prompt(tmp_path / "one/takes/episode_000001") == prompt
    with pytest.raises(ChronosError, match=r"no episode has the task 'wove'.*wave"):
        convert_to_rosbag(tmp_path / "lerobot", tmp_path / "x", ConversionOptions(tasks=["wove"]))


def test_refused_conversion_changes_no_files(tmp_path, converted):
    source = converted.parent / "in"
    (tmp_path / "text.h5").write_text("no HDF5")
    before = read_files(converted.parent) | read_files(tmp_path)
    for path, output_directory, choices, reason in [
        (source, converted, ConversionOptions(), "already exists"),
        (source, source / "new", ConversionOptions(), "inside the source"),
        (source, tmp_path / "out", ConversionOptions(cameras=["top"]), "observation.images.top"),
        (tmp_path / "text.h5", tmp_path / "out", ConversionOptions(), "Cannot read"),
        (converted / "takes", tmp_path / "out", ConversionOptions(), "--to lerobot"),
    ]:
        with pytest.raises(ChronosError, match=reason):
            convert_to_rosbag(path, output_directory, choices)
    assert read_files(converted.parent) | read_files(tmp_path) == before
    assert not (tmp_path / "out").exists()


@pytest.fixture(params=["takes", "lerobot"])
def convert_to(request, converted):
    """A function that converts the shared dataset, in each direction."""
    if request.param == "takes":
        return lambda directory: convert_to_rosbag(
            converted.parent / "in", directory, ConversionOptions()
        )
    return lambda directory: convert_to_lerobot(converted / "takes", directory, None, None, "")


def write_until_killed(directory):
    with stage_output(directory, directory.with_name("source"), last="") as staging:
        (staging / "partial.mcap").write_text("partial")
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_killed_conversion_can_be_run_again(tmp_path, convert_to):
    process = multiprocessing.get_context("fork").Process(None, write_until_killed, args=[tmp_path])
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL and list(tmp_path.rglob("partial.mcap"))
    assert convert_to(tmp_path).episodes == 2
    assert not list(tmp_path.rglob("partial.mcap")) and not list(tmp_path.glob(".*"))


def test_existing_hidden_directory_is_kept(tmp_path, convert_to):
    (tmp_path / ".unfinished").mkdir()
    (tmp_path / ".unfinished/notes.txt").write_text("notes")
    with pytest.raises(ChronosError, match=r"\.unfinished already exists"):
        convert_to(tmp_path)
    assert read_files(tmp_path) == {tmp_path / ".unfinished/notes.txt": b"notes"}


def test_locked_output_directory_is_refused(tmp_path, convert_to):
    with lock_output_directory(tmp_path), pytest.raises(ChronosError, match="Another command"):
        convert_to(tmp_path)


# The limits are reached in the robot file or a video, and in a bag or a Parquet file.
@pytest.mark.parametrize("max_file_bytes", [100, 8000])
def test_full_disk_is_reported_without_output(tmp_path, converted, convert_to, max_file_bytes):
    load_tracks(converted)  # Fills the decode cache.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, limits[1]))
    try:
        with pytest.raises(ChronosError) as error_info:
            convert_to(tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"Cannot write {tmp_path}/out: File too large. Nothing was" in str(error_info.value)
    assert not list(tmp_path.iterdir())


def test_generated_robot_file_cannot_start_executor(converted):
    with pytest.raises(ChronosError, match="remove `from_dataset`"):
        Executor(load_robot(converted / "robot.yaml")).start(0)


def test_lerobot_round_trip_preserves_episodes(tmp_path, converted):
    result = convert_to_lerobot(converted / "takes", tmp_path / "lerobot", None, None, "wave")
    assert (result.episodes, result.seconds) == (2, 11.8)
    table = pq.read_table(tmp_path / "lerobot/data/chunk-000/file-001.parquet")
    assert table["index"].to_pylist() == list(range(ROWS, 2 * ROWS))
    for key, values in make_joint_episode(1).items():
        np.testing.assert_allclose(table[key].to_pylist(), values, atol=1e-5)
    stats = json.loads((tmp_path / "lerobot/meta/stats.json").read_text())
    actions = np.vstack([make_joint_episode(seed)["action"] for seed in (0, 1)])
    np.testing.assert_allclose(stats["action"]["std"], actions.std(axis=0), atol=1e-5)
    for name, quantile in (("q01", 0.01), ("q99", 0.99)):
        expected = np.quantile(actions, quantile, axis=0)
        np.testing.assert_allclose(stats["action"][name], expected, atol=1e-5)
    assert np.shape(stats["observation.images.camera_top"]["mean"]) == (3, 1, 1)
    convert_to_rosbag(tmp_path / "lerobot", tmp_path / "again", ConversionOptions())
    assert_images_match(load_tracks(tmp_path / "again")[1]["camera_wrist"], 1)


def test_lerobot_export_matches_deployed_observations(tmp_path):
    camera = {"size": [16, 8], "crop": [0, 0, 32, 16]}
    wrench = {"streams.wrench": {"type": "wrench", "topic": "/wrench"}}
    config = edit_robot_file(
        tmp_path / "r.yaml", wrench, episode_bags.write_robot_file(tmp_path, camera=camera)
    )
    forces = [
        (
            t,
            "/wrench",
            serialization.make_wrench_message(
                episode_bags.to_epoch_ns(t), "tool", np.full(6, 5.0 + (t > 1))
            ),
        )
        for t in episode_bags.make_times(50)
    ]
    messages = (
        episode_bags.make_images(side=32),
        episode_bags.make_joint_states(episode_bags.get_joint_positions),
        episode_bags.make_array_commands(episode_bags.get_joint_positions),
    )
    bag_path = episode_bags.write_episode(tmp_path / "episode", config, *messages, forces)
    for shrink, expected in ((True, ((16, 8), (0, 0, 32, 16))), (False, ((32, 32), None))):
        output_directory = tmp_path / str(shrink)
        convert_to_lerobot(bag_path, output_directory, None, None, "", shrink)
        (written,) = load_policy_file(output_directory / "meta/chronos.yaml").cameras.values()
        assert (written.size, written.crop) == expected
    table = pq.read_table(output_directory / "data/chunk-000/file-000.parquet")
    wrenches = table["observation.sensors.wrench"].to_pylist()
    assert np.unique(wrenches).tolist() == [0, 1]
    arguments = [str(bag_path), "--to", "lerobot", "--out", str(tmp_path / "state"), "--observe"]
    assert "no numeric stream" in str(CliRunner().invoke(app, [*arguments, "camera"]).exception)
    assert CliRunner().invoke(app, [*arguments, "wrench"]).exit_code == 0
    states = pq.read_table(tmp_path / "state/data/chunk-000/file-000.parquet")["observation.state"]
    assert [row[-6:] for row in states.to_pylist()] == wrenches
    (names,) = load_policy_file(tmp_path / "state/meta/chronos.yaml").inputs.values()
    assert names[-6:] == tuple(f"wrench_{index}" for index in range(6))
