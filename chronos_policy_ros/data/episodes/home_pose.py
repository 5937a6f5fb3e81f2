"""The home pose, chosen among the start poses of recorded episodes."""

from collections.abc import Sequence

import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.data.episodes.command_gaps import to_metric_coordinates
from chronos_policy_ros.data.episodes.episode import Episode, get_label_sources
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.timing.lag_estimation import Signal


def select_home_pose(robot: Robot, episodes: Sequence[Episode]) -> list[float]:
    """Return the start state of the episode that is nearest the median, as `Home.srv` has it.

    It is one episode's actual start, since the mean of safe poses need not be safe.
    """
    streams = [arm.state for arm in robot.arms.values()]
    episodes = [
        episode
        for episode in episodes
        if all(len(episode.load_raw_track(name).capture_ns) for name in streams)
    ]
    if not episodes:
        raise ChronosError(
            f"No episode has samples of {', '.join(streams)}. Name this arm's episodes."
        )
    coordinates = []
    for arm in robot.arms.values():
        starts = np.array([_read_first_sample(episode, arm.state) for episode in episodes])
        signal = Signal(np.arange(len(starts)), starts)
        coordinates.append(to_metric_coordinates(signal, poses=arm.action != "joints")[0].values)
    points = np.hstack(coordinates)
    central = episodes[int(np.linalg.norm(points - np.median(points, axis=0), axis=1).argmin())]
    tracks, home = central.load_tracks(robot), []
    for name, arm in robot.arms.items():
        start = _read_first_sample(central, arm.state)
        labels = tracks[get_label_sources(robot, name)[0]]
        if arm.action == "joints" and len(labels.capture_ns):
            # A servo sags below its target, so only the command puts it where it was measured.
            command = labels.read_values()[0]
            tolerance = arm.limits.get_angular_limit("following_rad", robot.get_joint_names(arm))
            if (np.abs(command - start) <= tolerance).all():
                start = command
        home += start.tolist()
        if arm.gripper:
            # The label is the command, where there is one. The measured width would loosen a grasp.
            widths = tracks[str(get_label_sources(robot, name)[1])]
            if not len(widths.capture_ns):
                raise ChronosError(f"{central.name} has no gripper width. Name other episodes.")
            home += widths.read_values()[0].tolist()
    return home


def _read_first_sample(episode: Episode, stream: str) -> Floats:
    track = episode.load_raw_track(stream)
    sample: Floats = track.series.read_values(track.first_row, track.first_row + 1)[0]
    return sample
