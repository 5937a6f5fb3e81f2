"""The environment variables that determine which nodes a ROS process can reach."""

import os
import random
import socket
from pathlib import Path

from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.paths import get_package_path

DOMAINS = range(215, 233)
"""Valid, and beyond the 0 to 101 that ROS recommends to labs."""
_PROFILE_VARIABLES = ("FASTRTPS_DEFAULT_PROFILES_FILE", "FASTDDS_DEFAULT_PROFILES_FILE")
_DISCOVERY_VARIABLES = (
    "ROS_STATIC_PEERS",
    "ROS_DISCOVERY_SERVER",
    "ROS_SUPER_CLIENT",
    "CYCLONEDDS_URI",
)
_joined_domains: list[int] = []
_domain_locks: list[socket.socket] = []


def _use_profile(name: str) -> None:
    # Fast DDS 3 renamed the variable, and the ROS layer warns about the older name.
    older, newer = _PROFILE_VARIABLES
    variable = older if os.environ.get("ROS_DISTRO") in ("humble", "iron", "jazzy") else newer
    os.environ[variable] = str(get_package_path("config", name))


def use_large_image_profile() -> None:
    """Select this package's Fast DDS profile, unless the user has set a profile or transports."""
    has_local_profile = any(Path().glob("DEFAULT_FAST*_PROFILES.xml"))
    is_configured = any(map(os.environ.get, (*_PROFILE_VARIABLES, "FASTDDS_BUILTIN_TRANSPORTS")))
    if not has_local_profile and not is_configured:
        _use_profile("fastdds.xml")


def enter_sandbox(domain: int | None = None) -> int:
    """Confine this process and its children to this host and a private domain. Return its ID."""
    if domain is None:
        domain = _claim_domain()
    elif domain not in DOMAINS:
        raise ChronosError(f"A sandbox is numbered {DOMAINS[0]} to {DOMAINS[-1]}, not {domain}.")
    for name in list(os.environ):
        if name.startswith(
            ("FASTDDS_", "FASTRTPS_", "ROS_SECURITY_", "ROS_LOCALHOST", *_DISCOVERY_VARIABLES)
        ):
            del os.environ[name]
    if os.environ.get("ROS_DISTRO") == "humble":
        os.environ["ROS_LOCALHOST_ONLY"] = "1"
    else:
        os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
    os.environ |= {"ROS_DOMAIN_ID": str(domain), "RMW_IMPLEMENTATION": "rmw_fastrtps_cpp"}
    _use_profile("fastdds-loopback.xml")
    _joined_domains.append(domain)
    return domain


def get_sandbox_domain() -> int | None:
    return _joined_domains[-1] if _joined_domains else None


def _claim_domain() -> int:
    """Lock a domain that is not the user's and that no local node or other sandbox uses."""
    for domain in random.sample(DOMAINS, len(DOMAINS)):
        if str(domain) == os.environ.get("ROS_DOMAIN_ID"):
            continue
        # An abstract socket is a lock that needs no file and ends with its process.
        lock = socket.socket(socket.AF_UNIX)
        try:
            lock.bind(f"\0chronos-sandbox-{domain}")
            for port in range(7410 + 250 * domain, 7474 + 250 * domain, 2):
                with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
                    probe.bind(("127.0.0.1", port))
        except OSError:
            lock.close()
        else:
            _domain_locks.append(lock)
            return domain
    raise ChronosError(f"All {len(DOMAINS)} sandboxes are in use. Stop a demo or a test.")
