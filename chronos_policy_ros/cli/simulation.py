"""Commands for the simulated robot."""

import time
from collections import Counter
from pathlib import Path
from typing import Annotated, Literal

import typer

from chronos_policy_ros.cli.common import (
    BagsArgument,
    Episodes,
    Json,
    Namespace,
    OptionalConfig,
    OptionalModel,
    Out,
    Seed,
    SettingOverrides,
    SimConfigOption,
    Speed,
    Task,
    Timing,
    print_result,
    write_html_page,
)
from chronos_policy_ros.console import make_table, stderr_console, track_progress
from chronos_policy_ros.errors import ChronosError

app = typer.Typer()
_SPEED_BIN_M_PER_S = 0.0625
Look = Annotated[
    str, typer.Option(help="usual, or another-day: random lighting, camera shift, distractors.")
]
Environment = Annotated[
    str | None,
    typer.Option("--env", help="A Gymnasium environment as MODULE:FACTORY, in place of --task."),
]


def _require_environment_options(context: typer.Context, *required: str) -> None:
    """Raise if `--env` lacks one of the `required` options, or has one of the tasks' options."""
    for option in context.command.params:
        value = context.params[str(option.name)]
        if option.name in required and value is None:
            raise ChronosError(f"--env needs {option.opts[0]}. Add it.")
        if option.name in ("task", "look", "sim_config") and value != option.default:
            raise ChronosError(f"{option.opts[0]} does not apply to --env. Remove one of the two.")


@app.command()
def demo(
    task: Task = "conveyor",
    model: OptionalModel = None,
    timing: Timing = "nominal",
    episodes: Episodes = 20,
    seed: Seed = 0,
    config: OptionalConfig = None,
    sim_config: SimConfigOption = "",
    look: Look = "usual",
    out: Annotated[Path, typer.Option(help="Each demo writes a directory here.")] = Path("runs"),
    as_json: Json = False,
    namespace: Namespace = None,
) -> None:
    """Run a policy on the simulated arm, over ROS 2."""
    from chronos_policy_ros.ros.bringup.process_manager import ProcessManager
    from chronos_policy_ros.ros.bringup.sandbox import enter_sandbox
    from chronos_policy_ros.ros.core.namespaces import ROS_ARGS
    from chronos_policy_ros.sim.processes import make_sim_options, make_sim_processes

    sandbox = enter_sandbox()
    directory = out.resolve() / f"demo_{time.strftime('%Y%m%d_%H%M%S')}_{sandbox}"
    run_log, video, report = (directory / name for name in ("flight", "video.mp4", "report.html"))
    options = make_sim_options(
        task=task,
        model=model,
        config=config,
        timing=timing,
        seed=seed,
        rig=sim_config,
        look=look,
        out=run_log,
    )
    processes = make_sim_processes(options)
    directory.mkdir(parents=True)
    with ProcessManager(processes, [ROS_ARGS, "--log-level", "warn"]) as stack:
        from chronos_policy_ros.sim.demo import run_demo

        stderr_console.print(f"To watch: chronos --sandbox {sandbox} monitor")
        outcomes = run_demo(stack, seed, episodes, video)
    from chronos_policy_ros.monitor.reports.run_report import RunReport

    run_report = RunReport(run_log)
    write_html_page(report, run_report.render_html())
    summary, successes = run_report.summary, sum(outcome.success for outcome in outcomes)
    factors = [outcome.real_time_factor for outcome in outcomes if outcome.real_time_factor]
    fields = {
        "episodes": len(outcomes),
        "successes": successes,
        "real_time_factor": round(sum(factors) / max(len(factors), 1), 3),
        "stale_actions": summary.stale_actions,
        "latency_ms": summary.latency_ms,
        "capture_to_target_ms": summary.capture_to_target_ms,
        "reasons": Counter(outcome.reason for outcome in outcomes),
        "recording": run_log,
        "report": report,
        "video": video,
    }
    headline = (
        f"{successes} of {len(outcomes)} succeeded, at {fields['real_time_factor']} of real time."
    )
    print_result(as_json, fields, headline, summary.verdict, f"Video: {video}", f"Report: {report}")


@app.command()
def sim(
    task: Task = "conveyor",
    sim_config: SimConfigOption = "",
    look: Look = "usual",
    episodes: Annotated[int, typer.Option(min=0, help="Demonstrate this many for a recorder.")] = 0,
    seed: Seed = 0,
    namespace: Namespace = None,
) -> None:
    """Start only the simulated robot, to try the other commands on."""
    from chronos_policy_ros.ros.bringup.process_manager import ProcessManager
    from chronos_policy_ros.ros.bringup.sandbox import enter_sandbox, get_sandbox_domain
    from chronos_policy_ros.sim.config import validate_look
    from chronos_policy_ros.sim.processes import make_sim_options, make_sim_process

    validate_look(look, demonstrating=episodes > 0)
    options = make_sim_options(task=task, rig=sim_config, look=look, episodes=episodes, seed=seed)
    sandbox = get_sandbox_domain() or enter_sandbox()
    with ProcessManager([make_sim_process("sim", options)]) as stack:
        stderr_console.print(f"In other terminals: export CHRONOS_SANDBOX={sandbox}")
        stack.wait()


@app.command()
def collect(
    context: typer.Context,
    out: Out,
    task: Task = "conveyor",
    environment: Environment = None,
    expert: Annotated[
        str | None, typer.Option(help="For --env: MODULE:FACTORY of the demonstrator.")
    ] = None,
    config: OptionalConfig = None,
    episodes: Episodes = 100,
    seed: Seed = 0,
    sim_config: SimConfigOption = "",
    look: Annotated[str, typer.Option(hidden=True)] = "usual",
    as_json: Json = False,
) -> None:
    """Record demonstrations by the simulator's scripted operator, or by your own expert."""
    if environment:
        from chronos_policy_ros.data.rosbag.writer import get_new_bag_paths
        from chronos_policy_ros.evaluation.environment.collect import collect_in_environment

        _require_environment_options(context, "expert", "config")
        assert expert is not None and config is not None
        bag_paths = get_new_bag_paths(out, range(seed, seed + episodes))
        collected = collect_in_environment(environment, expert, config, bag_paths)
    elif expert or config:
        raise ChronosError("--expert and --config apply only to --env. Add it, or remove them.")
    else:
        from chronos_policy_ros.sim.collect import collect_demonstrations
        from chronos_policy_ros.sim.config import SimConfig, validate_look

        validate_look(look, demonstrating=True)
        collected = collect_demonstrations(task, episodes, out, seed, SimConfig.parse(sim_config))
    count = len(list(track_progress(collected, "Collecting", episodes)))
    print_result(as_json, {"episodes": count, "out": out}, f"Wrote {count} episodes to {out}.")


@app.command("eval")
def evaluate(
    context: typer.Context,
    model: OptionalModel = None,
    task: Task = "conveyor",
    environment: Environment = None,
    timing: Timing = "nominal",
    episodes: Episodes = 100,
    seed: Seed = 0,
    protocol: Annotated[
        Literal["default", "paper"], typer.Option(help="paper: the paper's request schedule.")
    ] = "default",
    schedule: Annotated[
        Literal["timed", "request", "arrival", "capture", "rtc"] | None,
        typer.Option(help="When actions are executed. Default: as the model was trained."),
    ] = None,
    look: Look = "usual",
    mask_force: Annotated[
        bool, typer.Option("--mask-force", help="Give the model zero force.")
    ] = False,
    speed: Speed = 1,
    config: OptionalConfig = None,
    as_json: Json = False,
) -> None:
    """Count a model's successes in simulation, faster than real time."""
    from statistics import median

    from chronos_policy_ros.config.file import load_robot
    from chronos_policy_ros.evaluation.simulated_stack import RolloutConfig, summarize_outcomes
    from chronos_policy_ros.monitor.confidence_interval import compute_wilson_interval

    if environment:
        # An environment may use another MuJoCo or renderer, so the simulator is not imported.
        from chronos_policy_ros.evaluation.environment.rollout import evaluate

        _require_environment_options(context, "model", "config")
        assert model is not None and config is not None
    else:
        from chronos_policy_ros.evaluation.rollout import evaluate
        from chronos_policy_ros.sim.config import get_task_model, get_task_robot_file

        default_config = get_task_robot_file(task)
        model, config = model or get_task_model(task), config or default_config
    robot = load_robot(config).with_schedule(schedule)
    paper = protocol == "paper"
    rollout_config = RolloutConfig(
        environment or task, robot, model, timing, paper, mask_force, look, speed
    )
    rollouts = evaluate(rollout_config, range(seed, seed + episodes))
    outcomes = list(track_progress(rollouts, "Evaluating", episodes))
    bands: dict[str, dict[str, int]] = {}
    for outcome in sorted(outcomes, key=lambda outcome: outcome.speed_m_per_s):
        if outcome.speed_m_per_s:
            low = outcome.speed_m_per_s // _SPEED_BIN_M_PER_S * _SPEED_BIN_M_PER_S
            label = f"{low:.4f}-{low + _SPEED_BIN_M_PER_S:.4f}"
            band = bands.setdefault(label, {"episodes": 0, "successes": 0})
            band["episodes"] += 1
            band["successes"] += outcome.success
    durations_s = [outcome.duration_s for outcome in outcomes if outcome.success]
    cycle_s = round(median(durations_s), 2) if durations_s else None
    fields = {**summarize_outcomes(outcomes), "cycle_s": cycle_s, "speed_bands": bands}
    successes, reasons = fields["successes"], fields["reasons"]
    low, high = compute_wilson_interval(successes, episodes)
    output: list[object] = []
    if bands:
        band_rows = [(label, *band.values()) for label, band in bands.items()]
        output.append(make_table(("Goal, m/s", "Episodes", "Successes"), band_rows))
    output.append(f"{successes} of {episodes} succeeded (95% interval {low:.0f} to {high:.0f}%).")
    if cycle_s:
        output.append(f"A success took {cycle_s} s (median).")
    reason_counts = ", ".join(f"{count} {reason}" for reason, count in reasons.items())
    print_result(as_json, fields, *output, f"Termination reasons: {reason_counts}")


@app.command()
def corrections(
    bags: BagsArgument,
    model: Annotated[Path, typer.Option(help="A Conveyor model trained on these bags.")],
    out: Out,
    seconds: Annotated[float, typer.Option(min=1, max=3600, help="Total correction time.")] = 120,
    episodes: Episodes = 100,
    sim_config: SimConfigOption = "camera_hz=30",
    overrides: SettingOverrides = None,
    as_json: Json = False,
) -> None:
    """Compare a scripted operator's corrections with as many seconds of demonstrations."""
    from chronos_policy_ros.evaluation.paper.corrections import DATA_SOURCES, CorrectionExperiment
    from chronos_policy_ros.sim.config import SimConfig

    experiment = CorrectionExperiment(model, bags, out, SimConfig.parse(sim_config))
    experiment.run(seconds, episodes, overrides or ())
    scores = {name: experiment.results[f"{name}_score"] for name in ("start", *DATA_SOURCES)}
    lines = [(name, score["episodes"], score["successes"]) for name, score in scores.items()]
    print_result(as_json, experiment.results, make_table(("Model", "Episodes", "Successes"), lines))
