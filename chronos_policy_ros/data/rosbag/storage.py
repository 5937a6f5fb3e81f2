"""Sequential readers for MCAP, SQLite and ROS 1 files.

They need no index or metadata, so they read all that a killed recorder had flushed. They write
nothing to the file or its directory.
"""

import bz2
import io
import shutil
import sqlite3
import struct
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import lz4.frame
import zstandard
from mcap import records
from mcap.exceptions import McapError
from mcap.reader import SeekingReader
from mcap.stream_reader import StreamReader
from rosbags.typesys.msg import normalize_msgtype

from chronos_policy_ros.errors import translate_os_errors

_MAX_RECORD_BYTES = 2**30
CORRUPTION_ERRORS = (
    McapError,
    sqlite3.DatabaseError,
    zstandard.ZstdError,
    struct.error,
    EOFError,
    KeyError,
    RuntimeError,
    ValueError,
)
"""The exceptions that the readers raise for a truncated or corrupt file."""


@dataclass(frozen=True)
class BagChannel:
    topic: str
    type: str
    serialization: str
    definition: str = ""


class BagRecord(NamedTuple):
    channel: BagChannel
    arrival_ns: int
    data: bytes


def read_storage(path: Path) -> Iterator[BagChannel | BagRecord]:
    """Yield a file's records, and each channel before its first record."""
    with ExitStack() as stack:
        file: IO[bytes] = stack.enter_context(path.open("rb"))
        uncompressed_path = path
        if path.suffix == ".zstd":
            decompressed = zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True)
            file, uncompressed_path = io.BufferedReader(decompressed), path.with_suffix("")
        if uncompressed_path.suffix == ".mcap":
            yield from _read_mcap(file)
        elif uncompressed_path.suffix != ".db3":
            yield from _read_ros1(file)
        elif uncompressed_path == path and not _has_journal(path):
            yield from _read_sqlite(_make_read_only_uri(path))
        else:
            copy = Path(stack.enter_context(tempfile.TemporaryDirectory()), "copy.db3")
            # A failed write has no filename, and would be reported as a failure to read the bag.
            with translate_os_errors(copy):
                with copy.open("wb") as target:
                    shutil.copyfileobj(file, target)
                if _has_journal(path):
                    shutil.copyfile(f"{path}-wal", f"{copy}-wal")
            yield from _read_sqlite(copy.as_uri())


def read_time_range(path: Path) -> tuple[int, int] | None:
    """Return the first and last arrival time in ns, or None if no message is readable."""
    times_ns: list[int] = []
    with suppress(OSError, *CORRUPTION_ERRORS):
        # Only a file that was closed has a summary. Any other is scanned.
        if path.suffix == ".mcap":
            with path.open("rb") as file:
                summary = SeekingReader(file, record_size_limit=_MAX_RECORD_BYTES).get_summary()
            if summary and summary.statistics and summary.statistics.message_count:
                return summary.statistics.message_start_time, summary.statistics.message_end_time
        elif path.suffix == ".db3" and not _has_journal(path):
            with closing(sqlite3.connect(_make_read_only_uri(path), uri=True)) as database:
                for aggregate in ("min", "max"):
                    query = f"SELECT {aggregate}(timestamp) FROM messages"
                    times_ns += database.execute(query).fetchone()
            return None if None in times_ns else (times_ns[0], times_ns[1])
    times_ns = []
    with suppress(OSError, *CORRUPTION_ERRORS):
        for item in read_storage(path):
            if isinstance(item, BagRecord):
                times_ns.append(item.arrival_ns)
    return (min(times_ns), max(times_ns)) if times_ns else None


def _make_read_only_uri(path: Path) -> str:
    return f"{path.resolve().as_uri()}?immutable=1"


def _has_journal(path: Path) -> bool:
    journal = Path(f"{path}-wal")
    return journal.exists() and journal.stat().st_size > 0


def _read_mcap(file: IO[bytes]) -> Iterator[BagChannel | BagRecord]:
    schemas: dict[int, tuple[str, str]] = {0: ("", "")}
    channels: dict[int, BagChannel] = {}
    for item in StreamReader(file, record_size_limit=_MAX_RECORD_BYTES).records:
        if isinstance(item, records.Message):
            yield BagRecord(channels[item.channel_id], item.log_time, item.data)
        elif isinstance(item, records.Schema):
            readable = item.encoding in ("ros2msg", "ros1msg")
            name = normalize_msgtype(item.name) if item.encoding == "ros1msg" else item.name
            schemas[item.id] = name, item.data.decode(errors="replace") if readable else ""
        elif isinstance(item, records.Channel) and item.id not in channels:
            name, definition = schemas[item.schema_id]
            channels[item.id] = BagChannel(item.topic, name, item.message_encoding, definition)
            yield channels[item.id]


def _read_sqlite(uri: str) -> Iterator[BagChannel | BagRecord]:
    with closing(sqlite3.connect(uri, uri=True)) as database:
        # Lets SQLite read a file that is shorter than its header says.
        database.execute("PRAGMA writable_schema=ON")
        definitions = {}
        if database.execute("PRAGMA table_info(message_definitions)").fetchall():
            query = "SELECT topic_type, encoded_message_definition FROM message_definitions"
            definitions = dict(database.execute(f"{query} WHERE encoding = 'ros2msg'"))
        topics = database.execute("SELECT id, name, type, serialization_format FROM topics")
        channels = {
            key: BagChannel(topic, message_type, serialization, definitions.get(message_type, ""))
            for key, topic, message_type, serialization in topics
        }
        yield from channels.values()
        query = "SELECT topic_id, timestamp, data FROM messages ORDER BY id"
        for key, arrival_ns, data in database.execute(query):
            yield BagRecord(channels[key], arrival_ns, data)


# rosbags reads ROS 1 files only through the index at their end, which a killed recorder omits.
_MESSAGE, _HEADER, _CHUNK, _CONNECTION = b"\x02", b"\x03", b"\x05", b"\x07"
_DECOMPRESSORS = {b"none": bytes, b"bz2": bz2.decompress, b"lz4": lz4.frame.decompress}


def _read_ros1(file: IO[bytes]) -> Iterator[BagChannel | BagRecord]:
    if file.readline(32) != b"#ROSBAG V2.0\n":
        raise ValueError("no ROS 1 header")
    channels: dict[bytes, BagChannel] = {}
    closed = False
    for fields, data in _read_ros1_records(file):
        if fields[b"op"] == _HEADER:
            closed = any(fields[b"index_pos"])
        elif fields[b"op"] == _MESSAGE:
            seconds, nanoseconds = struct.unpack("<II", fields[b"time"])
            yield BagRecord(channels[fields[b"conn"]], seconds * 10**9 + nanoseconds, data)
        elif fields[b"op"] == _CONNECTION and fields[b"conn"] not in channels:
            header = _parse_ros1_fields(data)
            message_type = normalize_msgtype(header[b"type"].decode())
            definition = header[b"message_definition"].decode()
            channel = BagChannel(fields[b"topic"].decode(), message_type, "ros1", definition)
            channels[fields[b"conn"]] = channel
            yield channel
    if not closed:
        raise EOFError("never closed")


def _read_ros1_records(file: IO[bytes]) -> Iterator[tuple[dict[bytes, bytes], bytes]]:
    for header in (blocks := _read_blocks(file)):
        fields, data = _parse_ros1_fields(header), next(blocks)
        if fields[b"op"] == _CHUNK:
            yield from _read_ros1_records(io.BytesIO(_DECOMPRESSORS[fields[b"compression"]](data)))
        else:
            yield fields, data


def _parse_ros1_fields(data: bytes) -> dict[bytes, bytes]:
    return dict(field.partition(b"=")[::2] for field in _read_blocks(io.BytesIO(data)))


def _read_blocks(file: IO[bytes]) -> Iterator[bytes]:
    while prefix := file.read(4):
        (size,) = struct.unpack("<I", prefix)
        block = file.read(min(size, _MAX_RECORD_BYTES))
        if len(block) < size:
            raise EOFError("a record is truncated")
        yield block
