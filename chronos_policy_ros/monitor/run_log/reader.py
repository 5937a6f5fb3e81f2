"""Reading of a run log: a bag that the flight recorder wrote."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.data.rosbag.reader import ROBOT_FILE, UndecodableError, find_single_bag
from chronos_policy_ros.data.rosbag.storage import BagRecord
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.messages import TOPICS, convert_message, get_type_name


class RunLog:
    def __init__(self, path: Path) -> None:
        self.bag = find_single_bag(path)
        directory = self.bag.files[0].parent
        self.no_run_error = ChronosError(
            f"{path} holds no run of a policy. Name a bag of the flight recorder; "
            "`chronos inspect` reads other bags."
        )
        if not (directory / ROBOT_FILE).is_file():
            raise self.no_run_error
        self.robot = load_robot(directory / ROBOT_FILE)

    def read_messages(self, classes: Collection[type[Any]]) -> Iterator[tuple[Any, ...]]:
        by_channel = {(TOPICS[cls], get_type_name(cls)): cls for cls in classes}
        for record in self.bag.read_records():
            if cls := by_channel.get((record.channel.topic, record.channel.type)):
                yield convert_message(cls, self._deserialize(record))

    def read_span(
        self, span_ns: tuple[int, int], cls: type[Any], topics: Collection[str]
    ) -> Iterator[tuple[str, int, Any]]:
        """Yield (topic, arrival_ns, message) within `span_ns`, for `cls` and for other `topics`."""
        for record in self.bag.read_records():
            topic, arrival_ns = record.channel.topic, record.arrival_ns
            if span_ns[0] <= arrival_ns <= span_ns[1]:
                if topic == TOPICS[cls]:
                    yield topic, arrival_ns, convert_message(cls, self._deserialize(record))
                elif topic in topics:
                    yield topic, arrival_ns, self._deserialize(record)

    def _deserialize(self, record: BagRecord) -> Any:
        try:
            return self.bag.deserialize_record(record)
        except UndecodableError as error:
            raise ChronosError(
                f"{self.bag.path} has a damaged {record.channel.type}. Copy it again."
            ) from error
