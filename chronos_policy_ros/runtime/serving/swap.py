"""The `swap` service's allowlist, and its rollback check after the warm-up.

Any node in the ROS domain can call the service, so a request must not choose code to run.
"""

from collections.abc import Sequence
from pathlib import Path

from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.runtime.bundle.bundle import MANIFEST, Bundle
from chronos_policy_ros.runtime.factory import make_bundle_loader, open_policy
from chronos_policy_ros.runtime.policy import ChunkPolicy
from chronos_policy_ros.runtime.server import Server

WARM_UP_TIMEOUT_S = 30
SETTLE_TIMEOUT_S = 10
"""How long a timing error may last after the warm-up, before it causes a rollback."""


def open_requested_policy(model: Path, allowed: Sequence[Path], robot: Robot) -> ChunkPolicy:
    """Load `model` if it is one of the `allowed` policies, and otherwise only as a bundle."""
    for allowed_model in allowed:
        if allowed_model.resolve() == model.resolve():
            # A path's suffix selects the adapter, so the requested path, maybe a link, is not used.
            return open_policy(allowed_model, robot)
    if not (model / MANIFEST).is_file():
        raise ChronosError(
            f"{model} is not a bundle: it has no {MANIFEST}. Other policies can run code, so each "
            "must be allowed at launch, with `chronos deploy --allow-policy` or `allow_policy:=`."
        )
    return make_bundle_loader(Bundle.open(model.resolve()), robot)()


def get_warm_up_error(server: Server, now_ns: int) -> str:
    """Return the error that requires a rollback of the new `server`, or ""."""
    status = server.get_status(now_ns, {})
    if error := status.failure or status.timing_problem:
        return error
    if not server.has_latency_estimate:
        return (
            f"The new policy did not complete its first requests within {WARM_UP_TIMEOUT_S} s. "
            "Check that the executor runs, and check its streams with `chronos doctor`."
        )
    return ""
