"""The locations of the package's data files and of the user's cache and state directories."""

from pathlib import Path

import platformdirs

from chronos_policy_ros.errors import ChronosError

_APPLICATION_NAME = "chronos"


def get_package_path(*parts: str) -> Path:
    """Return a path under `config/`, `models/` or `chronos_msgs/`, in a clone or an installation.

    Raise ChronosError if it does not exist.
    """
    package = Path(__file__).resolve().parent
    roots = [package.parent, *(prefix / "share" / package.name for prefix in package.parents)]
    root = next((root for root in roots if (root / "package.xml").is_file()), package.parent)
    path = root.joinpath(*parts)
    if not path.exists():
        raise ChronosError(f"The package file {path} is missing. Install the package again.")
    return path


def get_cache_directory(*parts: str) -> Path:
    """Return a path under XDG_CACHE_HOME, for data that can be rebuilt at any time."""
    return platformdirs.user_cache_path(_APPLICATION_NAME).joinpath(*parts)


def get_state_directory(*parts: str) -> Path:
    """Return a path under XDG_STATE_HOME, for logs."""
    return platformdirs.user_state_path(_APPLICATION_NAME).joinpath(*parts)
