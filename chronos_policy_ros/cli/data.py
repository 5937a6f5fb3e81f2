"""Commands that read bags."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from chronos_policy_ros.cli.common import (
    BagArgument,
    BagsArgument,
    Json,
    Namespace,
    OptionalConfig,
    OptionalModel,
    print_result,
    write_html_page,
)
from chronos_policy_ros.console import make_table, stderr_console, track_progress
from chronos_policy_ros.errors import ChronosError

if TYPE_CHECKING:
    from chronos_policy_ros.config.robot import Robot
    from chronos_policy_ros.config.streams import Stream
    from chronos_policy_ros.data.rosbag.reader import Bag
    from chronos_policy_ros.data.validation.episode_report import EpisodeReview
    from chronos_policy_ros.data.validation.topic_statistics import DataFinding, TopicStatistics

    TopicResults = list[tuple[list[TopicStatistics], list[DataFinding]]]

app = typer.Typer()
calibrate = typer.Typer(
    no_args_is_help=True, help="Measure how late the arm moves, or how wrong a camera's stamps are."
)
app.add_typer(calibrate, name="calibrate")
State = Annotated[
    str, typer.Option(help="The topic of the measured pose or joints. /tf needs --config.")
]
Write = Annotated[Path | None, typer.Option(help="A robot file to write the result into.")]


@app.command()
def inspect(
    bags: BagsArgument,
    config: OptionalConfig = None,
    html: Annotated[Path | None, typer.Option(help="A page with plots. Needs --config.")] = None,
    as_json: Json = False,
) -> None:
    """Find what is wrong with recordings, and which to drop."""
    from chronos_policy_ros.config.file import load_robot
    from chronos_policy_ros.data.rosbag.reader import find_bags
    from chronos_policy_ros.data.validation.topic_statistics import inspect_bag, summarize_topic
    from chronos_policy_ros.parallel import map_parallel

    if html and not config:
        raise ChronosError("--html shows episodes, which a robot file defines. Add --config.")
    robot = load_robot(config) if config else None
    inputs = find_bags(bags)
    stats, findings = defaultdict(list), []
    if robot:
        inspected, reviews, dataset_findings = _review_bags(robot, inputs, html)
    else:
        inspected = list(track_progress(map_parallel(inspect_bag, inputs), "Reading", len(inputs)))
    for bag, (bag_stats, bag_findings) in zip(inputs, inspected, strict=True):
        for entry in bag_stats:
            stats[entry.topic].append(entry)
        prefix = f"{bag.path}: " if len(inputs) > 1 else ""
        findings += [item._replace(message=prefix + item.message) for item in bag_findings]
    topics = {topic: summarize_topic(stats[topic]) for topic in sorted(stats)}
    fields: dict[str, Any] = {
        "topics": {topic: row._asdict() for topic, row in topics.items()},
        "episodes": [],
    }
    header = ("Topic", "Type", "Count", "Hz", "Worst gap, ms", "Stamp age, ms")
    output: list[object] = [make_table(header, [(topic, *row) for topic, row in topics.items()])]
    tables = []
    if robot:
        findings += dataset_findings
        fields["episodes"] = [_get_episode_fields(review) for review in reviews]
        episode_header = ("Episode", "s", "Usable, s", "Findings")
        tables.append(make_table(episode_header, map(_format_episode_row, reviews)))
    fields["findings"] = [finding._asdict() for finding in findings]
    output += [f"{code} {topic}: {message}" for code, topic, message in findings]
    if not findings:
        output.append("No findings on the topics.")
    print_result(as_json, fields, *output, *tables)


def _review_bags(
    robot: "Robot", bags: "list[Bag]", html: Path | None
) -> "tuple[TopicResults, list[EpisodeReview], list[DataFinding]]":
    """Return each bag's topic results, the reviews (worst first), and the dataset's findings."""
    from chronos_policy_ros.data.decoding.cache import use_cache
    from chronos_policy_ros.data.validation.episode_report import (
        collect_dataset_findings,
        inspect_episodes,
        reject_other_formats,
    )
    from chronos_policy_ros.parallel import map_parallel

    with use_cache():
        jobs = map_parallel(partial(inspect_episodes, robot), bags)
        inspected = list(track_progress(jobs, "Reading", len(bags)))
        reviews = reject_other_formats(robot, [r for bag in inspected for r in bag.reviews])
        reviews.sort(key=lambda review: -review.severity)
        if html:
            from chronos_policy_ros.monitor.reports.dataset_report import render_dataset_report

            write_html_page(html, render_dataset_report(robot, reviews))
    topic_results = [(bag.statistics, bag.findings) for bag in inspected]
    return topic_results, reviews, collect_dataset_findings(robot, reviews)


def _get_episode_fields(review: "EpisodeReview") -> dict[str, Any]:
    return {
        "name": review.episode.name,
        "seconds": review.duration_s,
        "usable_s": review.usable_s,
        "corrections_s": review.corrections_s,
        "success": review.episode.succeeded,
        "left_out_s": review.left_out_s,
        "findings": [finding._asdict() for finding in review.findings],
    }


def _format_episode_row(review: "EpisodeReview") -> tuple[object, ...]:
    result = "\n".join(" ".join(finding) for finding in review.findings) or "good"
    return review.episode.name, round(review.duration_s, 1), round(review.usable_s, 1), result


def _write_values(
    path: Path, key_paths: Sequence[tuple[str, ...]], topic: str, values: dict[str, float]
) -> None:
    from chronos_policy_ros.config.file import update_robot_file

    if not key_paths:
        raise ChronosError(f"{path} does not use {topic}. Name the robot file that does.")
    for key_path in key_paths:
        update_robot_file(path, key_path, values)
    stderr_console.print(f"Wrote {' and '.join(values)} to {path}.")


def _load_states(path: Path | None, command: str | None = None) -> "list[Stream]":
    """Return the arms' state streams, starting with that of the arm on topic `command`."""
    from chronos_policy_ros.config.file import load_robot

    if path is None:
        return []
    robot = load_robot(path)
    arms = sorted(robot.arms.values(), key=lambda arm: arm.controller.target_topic != command)
    return [robot.streams[arm.state] for arm in arms]


@calibrate.command()
def actuation(
    bag: BagArgument,
    command: Annotated[str, typer.Option(help="The topic of the targets.")],
    state: State,
    config: OptionalConfig = None,
    write: Write = None,
    as_json: Json = False,
) -> None:
    """Measure how far the arm's motion lags behind its commands."""
    from chronos_policy_ros.config.file import load_robot
    from chronos_policy_ros.data.calibration import estimate_actuation_lag
    from chronos_policy_ros.data.rosbag.reader import find_single_bag

    arms = load_robot(write).arms if write else {}
    lag = estimate_actuation_lag(
        find_single_bag(bag), command, state, _load_states(config or write, command)
    )
    if write:
        key_paths = [
            ("arms", name, "controller")
            for name, arm in arms.items()
            if command in (arm.controller.target_topic, arm.commands and arm.commands.topic)
        ]
        values = {"actuation_lag_s": round(max(lag.lag_ms, 0) / 1000, 4)}
        _write_values(write, key_paths, command, values)
    print_result(as_json, lag._asdict(), f"Actuation lag: {lag.lag_ms} ± {lag.uncertainty_ms} ms.")


@calibrate.command()
def camera(
    bag: BagArgument,
    camera: Annotated[str, typer.Option(help="The topic of the images.")],
    state: State,
    config: OptionalConfig = None,
    write: Write = None,
    as_json: Json = False,
) -> None:
    """Measure how much later than its capture an image is stamped."""
    from chronos_policy_ros.config.file import load_robot
    from chronos_policy_ros.data.calibration import estimate_camera_bias
    from chronos_policy_ros.data.rosbag.reader import find_single_bag

    streams = load_robot(write).streams if write else {}
    cameras = {name: stream for name, stream in streams.items() if stream.topic == camera}
    stamped = all(stream.stamp == "header" for stream in cameras.values())
    lag, age_ns = estimate_camera_bias(
        find_single_bag(bag), camera, state, _load_states(config or write), stamped=stamped
    )
    if write:
        values = {
            "stamp_bias_s": round(lag.lag_ms / 1000, 4),
            "stamp_age_s": round(age_ns / 1e9, 4),
        }
        _write_values(write, [("streams", name) for name in cameras], camera, values)
    fields = {**lag._asdict(), "stamp_age_ms": round(age_ns / 1e6, 1)}
    print_result(as_json, fields, f"Stamp bias: {lag.lag_ms} ± {lag.uncertainty_ms} ms.")


@app.command()
def report(
    bag: BagArgument,
    out: Annotated[Path, typer.Option(help="The page to write.")] = Path("report.html"),
    as_json: Json = False,
) -> None:
    """Write one page on why a run failed, and where its time went."""
    from chronos_policy_ros.monitor.reports.run_report import RunReport

    page = RunReport(bag)
    write_html_page(out, page.render_html())
    fields = {**page.summary._asdict(), "cause": page.cause, "out": out}
    print_result(as_json, fields, page.cause, page.summary.verdict, f"Wrote {out}.")


@app.command()
def replay(
    bag: BagArgument,
    model: OptionalModel = None,
    delay_ms: Annotated[
        float, typer.Option(min=-2000, max=2000, help="Add to each start delay.")
    ] = 0,
    demonstration: Annotated[
        bool, typer.Option("--demonstration", help="Move the arm along a demonstration.")
    ] = False,
    config: OptionalConfig = None,
    yes: Annotated[bool, typer.Option("--yes", help="Move without asking.")] = False,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Run a model again on a recorded run, or play a demonstration on the arm."""
    if demonstration:
        _play_demonstration(bag, config, yes, as_json)
        return
    from chronos_policy_ros.monitor.run_log.replay import replay_run_log

    difference = replay_run_log(bag, model, round(delay_ms * 1e6))
    message = (
        f"Over {difference.requests} requests, actions differ from the recorded ones by "
        f"{difference.mean_error:.3g} on average and {difference.max_error:.3g} at most."
    )
    print_result(as_json, difference._asdict(), message)


def _play_demonstration(bag: Path, config: Path | None, yes: bool, as_json: bool) -> None:
    from chronos_policy_ros.config.file import load_robot
    from chronos_policy_ros.ros.bringup.process_manager import ProcessManager
    from chronos_policy_ros.ros.bringup.processes import NodeOptions, NodeProcess
    from chronos_policy_ros.ros.core.node_handle import NodeHandle
    from chronos_policy_ros.tools.episode_replay import Demonstration, DemonstrationPlayer

    if config is None:
        raise ChronosError("Playing a demonstration needs the current limits. Add --config.")
    robot = load_robot(config)
    recorded = Demonstration.load(robot, bag)
    if not yes:
        typer.confirm("The arm will move. Is its workspace clear?", abort=True, err=True)
    with (
        NodeHandle("demonstration") as node,
        ProcessManager(
            [NodeProcess("executor", NodeOptions(config=config, with_model=False))]
        ) as stack,
    ):
        error = DemonstrationPlayer(node, stack, robot).play(recorded)
    units = {"mrad" if arm.action == "joints" else "mm" for arm in robot.arms.values()}
    distance = f"{1000 * error:.1f} {' or '.join(sorted(units))}"
    message = f"The arm kept within {distance} (RMS) of the recorded motion."
    print_result(as_json, {"rms_error": error}, message)
