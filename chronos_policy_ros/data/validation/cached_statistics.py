"""A bag's topic statistics and findings, stored in the decode cache."""

import json
from collections.abc import Collection
from functools import partial
from pathlib import Path

from chronos_policy_ros.data.decoding.cache import ensure_cache_entry
from chronos_policy_ros.data.decoding.cache_keys import get_entry_name
from chronos_policy_ros.data.rosbag.reader import Bag
from chronos_policy_ros.data.validation.topic_statistics import (
    DataFinding,
    TopicStatistics,
    inspect_bag,
)
from chronos_policy_ros.paths import get_cache_directory

_INDEX_FILE, _TIMES_FILE = "index.json", "times"


def load_topic_statistics(
    bag: Bag, command_topics: Collection[str]
) -> tuple[list[TopicStatistics], list[DataFinding]]:
    """Like `inspect_bag`, but it reads `bag` only once. Call it inside `use_cache`."""
    entry = get_cache_directory("bags", get_entry_name(bag, __name__, sorted(command_topics)))
    ensure_cache_entry(entry, partial(_write_statistics, bag, command_topics))
    index = json.loads((entry / _INDEX_FILE).read_text())
    statistics = []
    with (entry / _TIMES_FILE).open("rb") as file:
        for topic, type_name, arrival_count, age_count in index["topics"]:
            statistics.append(TopicStatistics(topic, type_name))
            statistics[-1].arrivals_ns.fromfile(file, arrival_count)
            statistics[-1].ages_ns.fromfile(file, age_count)
    return statistics, [DataFinding(*finding) for finding in index["findings"]]


def _write_statistics(bag: Bag, command_topics: Collection[str], directory: Path) -> None:
    statistics, findings = inspect_bag(bag, command_topics)
    with (directory / _TIMES_FILE).open("wb") as file:
        for item in statistics:
            file.write(item.arrivals_ns + item.ages_ns)
    topics = [(s.topic, s.type, len(s.arrivals_ns), len(s.ages_ns)) for s in statistics]
    (directory / _INDEX_FILE).write_text(json.dumps({"topics": topics, "findings": findings}))
