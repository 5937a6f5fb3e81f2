"""LeRobot datasets whose rows, videos and metadata disagree."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from chronos_policy_ros.data.convert.formats.base import BadEpisodeError
from chronos_policy_ros.data.convert.formats.registry import open_dataset
from chronos_policy_ros.data.convert.schema.robot_schema import ConversionOptions
from chronos_policy_ros.data.convert.to_rosbag import convert_to_rosbag
from chronos_policy_ros.errors import ChronosError
from fixtures import datasets
from fixtures.datasets import ROWS, generate_trajectory, make_episode_images

CAMERA = "observation.images.top"
EPISODES = [dict.fromkeys(("state", "action"), generate_trajectory(seed, 2)) for seed in range(3)]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    for version in ("v2.1", "v3.0"):
        datasets.write_lerobot(root / version, version, EPISODES)
    return root


@pytest.fixture
def v2_root(originals, tmp_path):
    return shutil.copytree(originals / "v2.1", tmp_path / "v2")


@pytest.fixture
def v3_root(originals, tmp_path):
    return shutil.copytree(originals / "v3.0", tmp_path / "v3")


def edit_table(path, rows=None, **columns):
    table = pq.read_table(path)
    table = table if rows is None else table.take(list(rows))
    pq.write_table(pa.table(table.to_pydict() | columns), path)


def edit_video_metadata(root, **fields):
    columns = {f"videos/{CAMERA}/{name}": values for name, values in fields.items()}
    edit_table(root / "meta/episodes/chunk-000/a.parquet", **columns)


def edit_info(root, **fields):
    path = root / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def identify_frames(episode):
    """Return the (episode index, frame index) that each row's image encodes."""
    colours = np.array([image[8, 8] for image in episode.read_images(CAMERA, None)], float)
    references = np.concatenate([make_episode_images(i)[:, 0, 0, ::-1] for i in range(3)])
    nearest = np.abs(colours[:, None] - references).sum(axis=2).argmin(axis=1)
    return np.column_stack(np.divmod(nearest, ROWS))


def assert_frames(episode, episode_index, rows=range(ROWS)):
    frames = identify_frames(episode)
    assert set(frames[:, 0]) == {episode_index}
    # The codec's error can reach that of one frame.
    assert np.abs(frames[:, 1] - rows).max() <= 1 and abs(np.mean(frames[:, 1] - rows)) < 0.6


@pytest.mark.parametrize("rows", [range(2, 60), range(25, 40), [*range(10), *range(30, 60)]])
def test_remaining_rows_keep_their_frames(v2_root, v3_root, rows):
    edit_table(v2_root / "data/episode_000001.parquet", rows)
    edit_table(v3_root / "data/file-000.parquet", [*range(ROWS), *(ROWS + row for row in rows)])
    for root in (v2_root, v3_root):
        assert_frames(open_dataset(root).episodes[1], 1, rows)


@pytest.mark.parametrize("stamps", [np.arange(ROWS) / 10 + 1.5, np.arange(ROWS) / 7, [0.0] * ROWS])
def test_video_with_one_frame_per_row_needs_no_matching_timestamps(v2_root, stamps):
    edit_table(v2_root / "data/episode_000001.parquet", timestamp=stamps)
    assert_frames(open_dataset(v2_root).episodes[1], 1)


def test_rows_beyond_their_segment_get_no_frames_of_the_next_episode(v3_root):
    edit_video_metadata(v3_root, from_timestamp=[0.0, 4, 12], to_timestamp=[4.0, 10, 18])
    assert len(identify_frames(open_dataset(v3_root).episodes[0])) == 40


@pytest.mark.parametrize(
    "fields",
    [
        {"file_index": [0, 0, 1], "from_timestamp": [0.0, 0, 6]},
        {"file_index": [1, 1, 1], "from_timestamp": [0.0, 0, 6]},
        {"file_index": [0, 1, 1], "from_timestamp": [0.0, 6, 12]},
        {"file_index": [0, 2, 2], "from_timestamp": [0.0, 0, 6]},
    ],
)
def test_stale_video_metadata_is_repaired_from_durations(v3_root, fields):
    for file_index, indices in enumerate([[0], [1, 2]]):
        pixels = np.concatenate([make_episode_images(index) for index in indices])
        datasets.write_video(v3_root / f"videos/{CAMERA}/file-{file_index:03d}.mp4", pixels)
    edit_video_metadata(v3_root, **fields)
    dataset = open_dataset(v3_root)
    assert len(dataset.decisions) == 1
    for index, episode in enumerate(dataset.episodes):
        assert_frames(episode, index)


def test_overlapping_ranges_that_cannot_be_repaired_are_refused(v3_root):
    edit_video_metadata(v3_root, from_timestamp=[0.0, 3, 12], to_timestamp=[6.0, 12, 18.0])
    *overlapping, intact = open_dataset(v3_root).episodes
    assert_frames(intact, 2)
    for episode in overlapping:
        with pytest.raises(BadEpisodeError, match="episodes 0 and 1 overlap"):
            identify_frames(episode)


def test_rows_are_found_in_an_unlisted_file(v3_root):
    for name, rows in (("file-001", range(ROWS, 3 * ROWS)), ("file-000", range(ROWS))):
        table = pq.read_table(v3_root / "data/file-000.parquet").take(list(rows))
        pq.write_table(table, v3_root / f"data/{name}.parquet")
    dataset = open_dataset(v3_root)
    assert "file-001" in dataset.decisions[0]
    for episode, arrays in zip(dataset.episodes, EPISODES, strict=True):
        np.testing.assert_allclose(
            episode.read_arrays(["state"])[1]["state"], arrays["state"], 1e-6
        )


def test_renumbered_files_keep_their_own_video(v2_root):
    edit_table(v2_root / "data/episode_000001.parquet", episode_index=[2] * ROWS)
    episode = open_dataset(v2_root).episodes[1]
    np.testing.assert_allclose(
        episode.read_arrays(["state"])[1]["state"], EPISODES[1]["state"], 1e-6
    )
    assert_frames(episode, 1)


def test_deleted_episode_keeps_numbers_and_unused_video_is_reported(v2_root, tmp_path):
    listing = v2_root / "meta/episodes.jsonl"
    listing.write_text(listing.read_text().partition("\n")[2])
    edit_table(v2_root / "data/episode_000002.parquet", range(40))
    result = convert_to_rosbag(v2_root, tmp_path / "out", ConversionOptions(cameras=[CAMERA]))
    assert result.skipped == {"episode 0": "meta/episodes does not list it"}
    assert sorted(path.name[-1] for path in (tmp_path / "out/takes").iterdir()) == ["1", "2"]
    assert f"In episode 2, {CAMERA} outlasts the rows by 2.00 s" in result.decisions[-1]


def test_path_templates_accept_fields_of_either_version(v2_root):
    (v2_root / "videos").rename(v2_root / "videos0")
    edit_info(v2_root, video_path="videos{chunk_index}/{video_key}/episode_{episode_index:06d}.mp4")
    assert_frames(open_dataset(v2_root).episodes[2], 2)
    for key, template, message in [
        ("video_path", "videos0/{video_key}/{episode_index}.mp4", "`video_path`.*episode_00000"),
        ("data_path", "data/{shard}.parquet", "`data_path`.*{episode_chunk}"),
    ]:
        edit_info(v2_root, **{key: template})
        with pytest.raises(ChronosError, match=message):
            open_dataset(v2_root)
