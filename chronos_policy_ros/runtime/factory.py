"""Policy loading, including the back end's check against a reference case."""

from functools import partial
from pathlib import Path
from pkgutil import resolve_name

from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.runtime.backends.base import Backend, compute_rms, run_case
from chronos_policy_ros.runtime.backends.selection import select_backend
from chronos_policy_ros.runtime.bundle.bundle import MANIFEST, Bundle
from chronos_policy_ros.runtime.bundle_policy import BundlePolicy
from chronos_policy_ros.runtime.policy import ChunkPolicy, PolicyOpener
from chronos_policy_ros.runtime.threads import choose_thread_count

# Loaded by name, because a robot may have only one of torch and ONNX Runtime.
_TORCH_BACKEND = "chronos_policy_ros.model.torch_backend:TorchBackend"
_ONNX_BACKEND = "chronos_policy_ros.runtime.backends.onnx_runtime:OnnxBackend"


def check_model(model: Path, robot: Robot) -> None:
    """Raise a ChronosError if `model` does not match the robot file. It loads no weights."""
    _make_loader(model, robot)


def open_policy(model: Path, robot: Robot) -> ChunkPolicy:
    """Load the policy at `model` on the back end that the robot file selects."""
    return _make_loader(model, robot)()


def _make_loader(model: Path, robot: Robot) -> PolicyOpener:
    if not (model / MANIFEST).exists():
        # Every node imports this module, and few need the adapters.
        from chronos_policy_ros.runtime.adapters.factory import make_adapter_opener

        return make_adapter_opener(model, robot)
    return make_bundle_loader(Bundle.open(model.resolve()), robot)


def make_bundle_loader(bundle: Bundle, robot: Robot) -> PolicyOpener:
    """Check `bundle` against the robot file, and return a function that loads it."""
    bundle.check_matches(robot)
    config = robot.policy
    return lambda: BundlePolicy(bundle, load_backend(bundle, config.backend, config.threads))


def load_backend(bundle: Bundle, name: str = "auto", threads: int | None = None) -> Backend:
    """Load the back end `name` and check it on the first reference case, which warms it up."""
    threads = choose_thread_count(threads)
    cases = bundle.load_cases()
    if name == "auto":
        return select_backend(partial(load_backend, bundle, threads=threads), cases)
    if name == "torch":
        backend: Backend = resolve_name(_TORCH_BACKEND)(bundle, threads)
    else:
        backend = resolve_name(_ONNX_BACKEND)(bundle, name, threads)
    error = compute_rms(run_case(backend, cases, 0) - cases.expected[0])
    if not error <= backend.tolerance:
        raise ChronosError(
            f"The {backend.name} back end misses the reference case of {bundle.path} by "
            f"{error:.2g} RMS, and the tolerance is {backend.tolerance:g}. Run `chronos export` on "
            "this machine, or choose another `policy.backend`."
        )
    return backend
