"""The training pipeline, from bags to a bundle."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from torch._dynamo.exc import TorchDynamoException
from torch.utils.tensorboard import SummaryWriter

from chronos_policy_ros.allocator import disable_heap_trimming
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.console import stderr_console
from chronos_policy_ros.data.decoding.cache import use_cache
from chronos_policy_ros.data.episodes.episode import Episode
from chronos_policy_ros.data.episodes.home_pose import select_home_pose
from chronos_policy_ros.data.episodes.selection import ALL_EPISODES, EpisodeFilter, load_episodes
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.filesystem import lock_output_directory
from chronos_policy_ros.model.policy import PolicyNetwork
from chronos_policy_ros.runtime.bundle.bundle import Bundle, ReferenceCases
from chronos_policy_ros.runtime.bundle.manifest import Manifest
from chronos_policy_ros.runtime.bundle.processing import NetworkInput
from chronos_policy_ros.timing.units import SECOND
from chronos_policy_ros.training.config import TrainingConfig
from chronos_policy_ros.training.data.dataset import TrainingDataset
from chronos_policy_ros.training.data.loader import sample_training_batch, to_examples
from chronos_policy_ros.training.data.split import split_train_validation
from chronos_policy_ros.training.export.bundle_writer import export_bundle, load_verified_policy
from chronos_policy_ros.training.finetuning import build_finetuning_manifest
from chronos_policy_ros.training.limit_check import find_exceeded_limits, write_limits
from chronos_policy_ros.training.manifest_builder import build_manifest
from chronos_policy_ros.training.parent_bundle import select_parent_streams
from chronos_policy_ros.training.pretrained_encoders import load_initial_encoders
from chronos_policy_ros.training.progress import ProgressEstimator
from chronos_policy_ros.training.provenance import (
    EpisodeProvenance,
    get_episode_key,
    load_trained_episodes,
    serialize_episode_list,
)
from chronos_policy_ros.training.run_directory import (
    LOGS,
    RUN_DIRECTORY,
    check_output_directory,
    prepare_run_directory,
    remove_run_directory,
)
from chronos_policy_ros.training.scenes import fit_episode_scenes
from chronos_policy_ros.training.trainer import Trainer
from chronos_policy_ros.training.validation import compute_validation_metrics
from chronos_policy_ros.training.validation_predictions import PREDICTIONS, write_predictions

_CASE_COUNT = 8
_GAP_PERIODS = 5
_DECODING_TIMEOUT = timedelta(days=1)
"""How long the other processes wait while the main process decodes the bags."""


def train_policy(
    robot: Robot,
    bags: Sequence[Path],
    output_directory: Path,
    settings: TrainingConfig,
    parent: Bundle | None = None,
    selection: EpisodeFilter = ALL_EPISODES,
    robot_file: Path | None = None,
) -> Bundle | None:
    """Train and export a model, resuming an unfinished run in `output_directory`.

    With a `parent`, fine-tune that model, whose network `settings` must match. With a `robot_file`,
    raise the limits in it that the episodes exceed. Only the main process returns the bundle.
    """
    disable_heap_trimming()
    if parent:
        robot = select_parent_streams(parent, robot)
    accelerator = create_accelerator(settings)
    stderr_console.quiet = not accelerator.is_main_process
    try:
        with use_cache(), ExitStack() as lock:
            with accelerator.main_process_first():
                if accelerator.is_main_process:
                    lock.enter_context(lock_output_directory(output_directory))
                    check_output_directory(output_directory)
                episodes = selection.select(load_episodes(robot, bags))
                if accelerator.is_main_process:
                    prepare_run_directory(
                        output_directory / RUN_DIRECTORY, robot, episodes, settings, parent
                    )
            return _train(
                accelerator, robot, episodes, output_directory, settings, parent, robot_file
            )
    except KeyboardInterrupt:
        stderr_console.print("Stopped. Repeat the command to resume.")
        raise
    except TorchDynamoException as error:
        cause = " ".join(str(error).partition("\n\n")[0].split())
        raise ChronosError(
            f"torch cannot compile for this GPU ({cause}). Install Triton, a C compiler and "
            "Python's headers, or train more slowly with TORCH_COMPILE_DISABLE=1."
        ) from error


def _select_precision(settings: TrainingConfig) -> str:
    """Resolve `auto` to bf16 only if the processor has it natively. Emulation is much slower."""
    if settings.precision != "auto":
        return settings.precision
    if torch.cuda.is_available():
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "no"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "no"


def create_accelerator(settings: TrainingConfig) -> Accelerator:
    return Accelerator(
        cpu=not torch.cuda.is_available(),
        mixed_precision=_select_precision(settings),
        kwargs_handlers=[
            DistributedDataParallelKwargs(find_unused_parameters=settings.encoder_share < 1),
            InitProcessGroupKwargs(timeout=_DECODING_TIMEOUT),
        ],
    )


def _train(
    accelerator: Accelerator,
    robot: Robot,
    episodes: Sequence[Episode],
    output_directory: Path,
    settings: TrainingConfig,
    parent: Bundle | None,
    robot_file: Path | None,
) -> Bundle | None:
    run_directory = output_directory / RUN_DIRECTORY
    earlier = load_trained_episodes(parent) if parent else []
    _log_missing_episodes(earlier, episodes)
    tables_directory = run_directory / f"tables_{accelerator.process_index}"
    training, held_out = split_train_validation(
        robot, episodes, settings, tables_directory, {entry.key for entry in earlier}
    )
    if parent:
        policy = load_verified_policy(parent)
        manifest = build_finetuning_manifest(parent.manifest, training, settings)
    else:
        policy, manifest = create_policy(training, settings)
    _log_timing_coverage(training, manifest)
    if robot_file and accelerator.is_main_process:
        write_limits(robot_file, list(find_exceeded_limits(training)))
    else:
        for limit in find_exceeded_limits(training):
            stderr_console.print(limit.message)
    trainer = Trainer(accelerator, policy, training, manifest, settings, run_directory)
    log_directory = (output_directory if accelerator.is_main_process else run_directory) / LOGS
    with SummaryWriter(log_directory) as writer:
        _run_trainer(trainer, writer)
        accelerator.wait_for_everyone()
        if not accelerator.is_main_process:
            return None
        policy = accelerator.unwrap_model(policy, keep_fp32_wrapper=False).eval()
    errors = None
    if held_out:
        errors = compute_validation_metrics(policy, held_out, training, manifest)
        write_predictions(policy, held_out, manifest, log_directory / PREDICTIONS)
    record: dict[str, object] = {
        "settings": settings.model_dump(mode="json"),
        "episodes": training.episode_count,
        "steps": trainer.steps,
        "held_out": errors._asdict() if errors else None,
    }
    if parent:
        record["from"] = str(parent.path)
    used = [review.episode for review in training.reviews if review.usable_s]
    home = tuple(select_home_pose(robot, used))
    failed = errors is not None and errors.failed
    manifest = manifest.model_copy(
        update={"record": record, "home": home, "failed_validation": failed}
    )
    episode_list = serialize_episode_list(
        training.reviews, held_out.reviews if held_out else [], earlier
    )
    stderr_console.print("Exporting.")
    cases = _sample_reference_cases(held_out or training, manifest, settings)
    scenes = fit_episode_scenes(robot, used)
    bundle = export_bundle(policy, manifest, cases, output_directory, scenes, episode_list)
    remove_run_directory(run_directory)
    return bundle


def create_policy(
    dataset: TrainingDataset, settings: TrainingConfig
) -> tuple[PolicyNetwork, Manifest]:
    torch.manual_seed(settings.seed)
    shape, encoders = load_initial_encoders(dataset.robot, settings)
    manifest = build_manifest(dataset, settings, shape, encoders[0])
    return PolicyNetwork(manifest.network, encoders), manifest


def _log_missing_episodes(
    earlier: Sequence[EpisodeProvenance], episodes: Sequence[Episode]
) -> None:
    keys = set(map(get_episode_key, episodes))
    if missing := [entry for entry in earlier if entry.role == "trained" and entry.key not in keys]:
        stderr_console.print(
            f"{len(missing)} of the model's training episodes are missing here, such as "
            f"{missing[0].name}. It may forget them, so name their bags too."
        )


def _log_timing_coverage(dataset: TrainingDataset, manifest: Manifest) -> None:
    stderr_console.print(
        f"The model will cover start delays up to {1000 * manifest.max_start_delay_s:.0f} ms."
    )
    for name, stream in manifest.streams.items():
        capture_ns, arrival_ns = (times[:100_000] for times in dataset.get_times(name))
        intervals_ns = np.diff(capture_ns)
        # The median alone would misjudge a stream whose intervals are bimodal.
        period_ns = intervals_ns[intervals_ns <= _GAP_PERIODS * np.median(intervals_ns)].mean()
        stderr_console.print(
            f"  {name}: {SECOND / period_ns:.0f} Hz, "
            f"{np.median(arrival_ns - capture_ns) / 1e6:.0f} ms late. The model will also cope "
            f"with samples that are up to {1000 * stream.max_age_s:.0f} ms old."
        )
    if all(manifest.network.get_slot_count(camera) == 1 for camera in manifest.network.cameras):
        stderr_console.print(
            "It sees one image at a time. If objects move by themselves, as on a belt, give the "
            "camera `count: 3` in the robot file."
        )


def _run_trainer(trainer: Trainer, writer: SummaryWriter) -> None:
    if trainer.completed_steps:
        stderr_console.print(f"Resuming at step {trainer.completed_steps}.")
    else:
        stderr_console.print(f"Training for {trainer.steps} steps.")
    estimator = ProgressEstimator(trainer.steps)
    for progress in trainer.run_steps():
        if progress.steps % 1 == 0:
            writer.add_scalar("loss", progress.loss, int(progress.steps))
        if message := estimator.update(progress, time.monotonic()):
            stderr_console.print(message)


def _sample_reference_cases(
    dataset: TrainingDataset, manifest: Manifest, settings: TrainingConfig
) -> ReferenceCases:
    rng = np.random.default_rng(0)
    batch = sample_training_batch(dataset, manifest, settings, rng, _CASE_COUNT)
    observed, action_times_s, actions, _ = to_examples(dataset, manifest, batch)
    inputs = {
        name: NetworkInput(*(part.numpy() for part in observation))
        for name, observation in observed.items()
    }
    noise = rng.standard_normal(actions.shape, np.float32)
    return ReferenceCases(inputs, action_times_s.numpy(), noise, actions.numpy())
