import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from rosbags.rosbag2 import StoragePlugin, Writer

from chronos_policy_ros import serialization
from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.data.decoding import cache, cache_keys
from chronos_policy_ros.data.decoding.cache import use_cache
from chronos_policy_ros.data.decoding.command_reader import get_target_series_name
from chronos_policy_ros.data.decoding.decoded_bag import decode_bag
from chronos_policy_ros.data.rosbag.reader import Bag, find_bags, find_single_bag
from chronos_policy_ros.data.validation.episode_report import inspect_episodes, summarize_episode
from chronos_policy_ros.data.validation.topic_statistics import inspect_bag, summarize_topic
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.sensors.camera import preprocessing
from fixtures.episode_bags import (
    JOINTS,
    TARGETS,
    get_joint_positions,
    make_array_commands,
    make_images,
    make_joint_states,
    make_times,
    to_epoch_ns,
    write_episode,
    write_robot_file,
)


def write_storage_file(path, start_s):
    """Write one second of messages to a storage file without metadata."""
    storage = StoragePlugin.MCAP if path.suffix == ".mcap" else StoragePlugin.SQLITE3
    scratch = path.parent / f".{path.name}"
    with Writer(scratch, version=8, storage_plugin=storage) as bag:
        channel = bag.add_connection(
            "/width", serialization.WIDTH, typestore=serialization.TYPESTORE
        )
        for time_s in make_times(10, start_s, start_s + 1):
            bag.write(
                channel,
                to_epoch_ns(time_s),
                serialization.serialize(serialization.make_width_message(0.0)),
            )
    next(file for file in scratch.iterdir() if file.name != "metadata.yaml").rename(path)


def count_files_per_bag(directory):
    return [len(bag.files) for bag in find_bags([directory])]


@pytest.mark.parametrize("extension", ["mcap", "db3"])
@pytest.mark.parametrize(
    ("starts_s", "files"),
    [
        ({"1": 0, "2": 86_400, "10": 3}, [1, 1, 1]),
        ({"0": 0, "1": 3}, [1, 1]),
        ({"0": 0, "1": 0}, [1, 1]),
        ({"01": 0, "1": 50}, [1, 1]),
        ({"0": 0, "1": 1, "2": 2, "3": 60}, [3, 1]),
    ],
)
def test_numbered_files_are_one_bag_only_if_contiguous(tmp_path, extension, starts_s, files):
    for number, start_s in starts_s.items():
        write_storage_file(tmp_path / f"demo_{number}.{extension}", start_s)
    assert count_files_per_bag(tmp_path) == files


def test_dated_files_are_one_bag_by_metadata_or_if_contiguous(tmp_path):
    names = [f"{part}_my_demo_2026_06_01-12_00_{part:02}.mcap" for part in (8, 9, 10, 11)]
    for name, start_s in zip(names, (0, 1, 2, 60), strict=True):
        write_storage_file(tmp_path / name, start_s)
    assert count_files_per_bag(tmp_path) == [3, 1]
    (tmp_path / names[1]).rename(tmp_path / "renamed.mcap")
    names[1] = "renamed.mcap"
    metadata = f"rosbag2_bagfile_information: {{relative_file_paths: {names}}}"
    (tmp_path / "metadata.yaml").write_text(metadata)
    bag = find_single_bag(tmp_path)
    assert (bag.path, [file.name for file in bag.files]) == (tmp_path, names)


def test_grouping_handles_truncated_files_and_prefers_metadata(tmp_path):
    for number, start_s in enumerate((0, 1, 60)):
        write_storage_file(tmp_path / f"demo_{number}.mcap", start_s)
    truncated = tmp_path / "demo_1.mcap"
    truncated.write_bytes(truncated.read_bytes()[:-40])
    assert count_files_per_bag(tmp_path) == [2, 1]
    listed = "[demo_0.mcap, demo_1.mcap, demo_2.mcap]"
    text = f"rosbag2_bagfile_information: {{relative_file_paths: {listed}}}"
    (tmp_path / "metadata.yaml").write_text(text)
    assert count_files_per_bag(tmp_path) == [3]


ENTRIES_PER_BAG = 2
NEGATED_COMMANDS = {"topic": TARGETS, "type": serialization.FLOAT_ARRAY, "scale": -1}


@pytest.fixture
def decode(tmp_path, monkeypatch):
    """A function that decodes an episode by its number, and returns its cache entry.

    Episodes 2 and 3 are in one directory.
    """
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    config = write_robot_file(tmp_path)
    episodes = [
        write_episode(tmp_path / name, config, make_array_commands(get_joint_positions))
        for name in ("a/0", "b/0", "c/0", "c/1")
    ]

    def decode_episode(number, **keys):
        robot = load_robot(write_robot_file(tmp_path, **keys))
        return decode_bag(robot, find_single_bag(episodes[number])).series["arm"].stem.parent

    return decode_episode


def test_cache_key_depends_on_config_and_source_code(decode, monkeypatch):
    first = decode(0)
    assert decode(0) == first
    assert decode(0, limits={"joint_range_rad": dict.fromkeys(JOINTS, (-3, 3))}) == first
    assert decode(0, commands=NEGATED_COMMANDS) != first
    monkeypatch.setattr(cache_keys, "_hash_source_code", lambda _: "another release")
    assert decode(0) != first


def test_camera_is_decoded_again_only_if_its_own_settings_change(tmp_path, monkeypatch):
    config = write_robot_file(tmp_path)
    parts = make_images(), make_array_commands(get_joint_positions)
    bag = find_single_bag(write_episode(tmp_path / "episode", config, *parts))

    def decode_series(**keys):
        return decode_bag(load_robot(write_robot_file(tmp_path, **keys)), bag).series

    first, resized = decode_series(), decode_series(camera={"size": [16, 8]})
    assert resized["camera"].shape == (8, 16, 3) and resized["arm"].stem == first["arm"].stem
    monkeypatch.delattr(preprocessing, "preprocess_image")
    negated = decode_series(commands=NEGATED_COMMANDS, camera={"count": 3})
    assert negated["camera"].count == 50 and negated["camera"].stem == first["camera"].stem
    target = get_target_series_name("arm")
    assert np.array_equal(negated[target].read_values(), -first[target].read_values())


def test_identical_cameras_share_an_entry(tmp_path):
    config = write_robot_file(tmp_path)
    bag = find_single_bag(write_episode(tmp_path / "episode", config, make_images()))
    robot = load_robot(config)
    streams = robot.streams | {"twin": robot.streams["camera"]}
    series = decode_bag(robot.model_copy(update={"streams": streams}), bag).series
    assert series["twin"].stem == series["camera"].stem
    assert series["twin"].read_values()[:, 0, 0, 0].tolist() == list(range(50))


def test_source_hash_covers_exactly_the_modules_that_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr("chronos_policy_ros.__file__", str(tmp_path / "__init__.py"))
    (tmp_path / "sub").mkdir()
    (tmp_path / "root.py").write_text("from chronos_policy_ros.sub import (\n    imported,\n)")
    (tmp_path / "sub/imported.py").write_text('TYPE = "chronos_policy_ros.sub.loaded:Stream"')

    def hash_with(name, source):
        (tmp_path / name).write_text(source)
        return cache_keys._hash_source_code.__wrapped__("chronos_policy_ros.root")

    assert hash_with("sub/loaded.py", "scale = 1") != hash_with("sub/loaded.py", "scale = 2")
    assert hash_with("trainer.py", "steps = 1") == hash_with("trainer.py", "steps = 2")


def test_inspected_bag_is_not_read_again(tmp_path, monkeypatch):
    config = write_robot_file(tmp_path)
    images = make_images()
    parts = images[:10] + images[30:], make_joint_states(get_joint_positions)
    bag = find_single_bag(write_episode(tmp_path / "episode", config, *parts))
    statistics, findings = inspect_bag(bag)
    summarize_episode(bag.path, config)
    monkeypatch.delattr(Bag, "read_records")
    cached = inspect_episodes(load_robot(config), bag)
    assert cached.findings == findings != []
    assert [summarize_topic([s]) for s in cached.statistics] == [
        summarize_topic([s]) for s in statistics
    ]


@pytest.mark.parametrize("name", ["1.times", "1.values", "index.json"])
@pytest.mark.parametrize("damage", ["overwrite", "truncate", "delete"])
def test_damaged_cache_entry_is_rebuilt(decode, name, damage):
    path = decode(0) / name
    expected = path.read_bytes()
    decode(0)
    if damage == "delete":
        path.unlink()
    else:
        path.write_bytes(expected[::-1] if damage == "overwrite" else expected[:-8])
    assert decode(0) == path.parent and path.read_bytes() == expected
    assert len(list(path.parent.parent.iterdir())) == ENTRIES_PER_BAG


def test_unchanged_cache_entry_is_verified_only_once(decode, monkeypatch):
    entry = decode(0)
    monkeypatch.delattr(cache, "_compute_checksum")
    assert decode(0) == entry


@pytest.mark.parametrize(("min_synced_bytes", "expected_count"), [(2**24, ENTRIES_PER_BAG), (0, 0)])
def test_reboot_verifies_only_entries_that_were_not_synced(
    decode, monkeypatch, min_synced_bytes, expected_count
):
    monkeypatch.setattr(cache, "_MIN_SYNCED_BYTES", min_synced_bytes)
    decode(0)
    verified, compute_checksum = [], cache._compute_checksum
    monkeypatch.setattr("psutil.boot_time", lambda: 1.0)
    monkeypatch.setattr(
        cache, "_compute_checksum", lambda e: verified.append(e) or compute_checksum(e)
    )
    decode(0)
    assert len(verified) == expected_count


def test_only_errors_in_the_cache_are_attributed_to_it(tmp_path):
    entry = tmp_path / "cache/entry"
    with pytest.raises(FileNotFoundError):
        cache.ensure_cache_entry(entry, lambda _: (tmp_path / "missing.msg").read_text())
    with pytest.raises(ChronosError, match=r"decode cache .* No space left"):
        cache.ensure_cache_entry(entry, lambda _: Path("/dev/full").write_text("samples"))
    assert list(entry.parent.iterdir()) == []


def test_concurrent_decoding_of_one_bag_leaves_one_entry(decode, monkeypatch):
    rename = Path.rename

    def rename_after_other_process(source, directory):
        shutil.copytree(source, directory)
        return rename(source, directory)

    monkeypatch.setattr(Path, "rename", rename_after_other_process)
    directory = decode(0)
    assert len(list(directory.parent.iterdir())) == ENTRIES_PER_BAG


def age_entries(directory, seconds):
    for entry in directory.iterdir():
        os.utime(entry, (0, entry.stat().st_mtime - seconds))


def test_cache_evicts_to_its_limit_except_entries_in_use(decode, monkeypatch):
    entries = {}
    for number in (1, 0, 2):
        entries[number] = decode(number)
        age_entries(entries[number].parent, 10)
    entries = [entries[number] for number in range(3)]
    size = sum(file.stat().st_size for file in entries[0].parent.glob("*/*")) / 3
    monkeypatch.setenv("CHRONOS_CACHE_GB", str(2.3 * size / 1e9))
    with use_cache():
        pass
    assert [directory.exists() for directory in entries] == [True, False, True]
    monkeypatch.setenv("CHRONOS_CACHE_GB", "0")
    with use_cache():
        decode(0)
        with use_cache():
            pass
        assert [directory.exists() for directory in entries] == [True, False, False]


def test_dataset_beyond_the_limit_stays_until_another_is_used(decode, monkeypatch):
    monkeypatch.setenv("CHRONOS_CACHE_GB", "0")
    entries, existing = [], []
    # As the recorder does, each command uses only one episode of the dataset.
    for number in (2, 3, 0):
        with use_cache():
            entries.append(decode(number))
        existing.append([entry.exists() for entry in entries])
        age_entries(entries[-1].parent, 10)
    assert existing == [[True], [True, True], [False, False, True]]


def test_cache_evicts_expired_entries(decode, monkeypatch):
    entries = [decode(number) for number in range(2)]
    for directory in entries:
        os.utime(directory, (0, 0))
    with use_cache():
        decode(0)
    assert [directory.exists() for directory in entries] == [True, False]
    monkeypatch.setenv("CHRONOS_CACHE_GB", "20 GB")
    with pytest.raises(ChronosError, match="number of gigabytes"), use_cache():
        pass
