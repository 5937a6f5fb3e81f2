"""An episode's prompt: its task as text, stored beside the bag so that it can be edited."""

from pathlib import Path

from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.filesystem import write_file_atomically

PROMPT_FILE = "prompt.txt"


def read_prompt(bag_directory: Path) -> str:
    """Return the prompt of the episodes in `bag_directory`, or "" if they have none."""
    path = bag_directory / PROMPT_FILE
    if not path.is_file():
        return ""
    try:
        return path.read_text(encoding="utf-8-sig").removesuffix("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise ChronosError(f"Cannot read {path}. Replace it with readable UTF-8 text.") from error


def write_prompt(bag_directory: Path, prompt: str) -> None:
    with write_file_atomically(bag_directory / PROMPT_FILE) as path:
        path.write_text(f"{prompt}\n", encoding="utf-8", errors="replace")
