"""The names of a bag's cache entries, which hash all that their contents depend on."""

import functools
import hashlib
import json
import re
from importlib.metadata import version
from pathlib import Path

import cv2

import chronos_policy_ros
from chronos_policy_ros.data.decoding.cache import GROUP_SEPARATOR
from chronos_policy_ros.data.rosbag.reader import Bag

_REFERENCE = re.compile(r"chronos_policy_ros((?:\.\w+)*)(?: import (\([^)]*\)|.*))?")


def get_entry_name(bag: Bag, module: str, settings: object, own_settings: object = None) -> str:
    """Return the name of the entry that `module` computes from `bag`.

    Entries with equal `settings` for the bags of one directory form a group: a dataset.
    `own_settings` are those that may differ between its bags.
    """
    files = [*bag.files, *filter(Path.exists, [bag.path / "metadata.yaml"])]
    stats = [(file.name, file.stat()) for file in files]
    versions = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats]
    path = bag.path.resolve()
    group = _hash_json([_hash_source_code(module), str(path.parent), settings])
    return f"{group}{GROUP_SEPARATOR}{_hash_json([path.name, versions, own_settings])}"


def _hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


@functools.cache
def _hash_source_code(module: str) -> str:
    """Hash the codecs' versions, `module`, and each of our modules that it names, recursively."""
    package = Path(chronos_policy_ros.__file__).parent
    sources: dict[str, str] = {}
    pending = [module]
    while pending:
        for parent, imported in _REFERENCE.findall(pending.pop()):
            for name in (parent, *(f"{parent}.{name}" for name in re.findall(r"\w+", imported))):
                path = package / f"{name[1:].replace('.', '/')}.py"
                if name not in sources and path.is_file():
                    sources[name] = path.read_text("utf-8")
                    pending.append(sources[name])
    return _hash_json([cv2.__version__, version("av"), sources])
