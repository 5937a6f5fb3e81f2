"""Commands for a live robot."""

import math
import os
import signal
from pathlib import Path
from typing import Annotated

import typer

from chronos_policy_ros.cli.common import (
    Config,
    Json,
    Namespace,
    OptionalModel,
    Out,
    Timing,
    print_result,
)
from chronos_policy_ros.console import make_table, stderr_console, stdout_console
from chronos_policy_ros.errors import ChronosError

app = typer.Typer()


@app.command()
def init(
    bag: Annotated[
        Path | None, typer.Argument(help="A bag, in place of the running drivers.")
    ] = None,
    out: Annotated[Path, typer.Option(help="The file to write.")] = Path("robot.yaml"),
    state: Annotated[
        list[str] | None,
        typer.Option(help="The measured JointState topic. Repeat it for each arm."),
    ] = None,
    command: Annotated[
        list[str] | None, typer.Option(help="The controller's topic, in the order of --state.")
    ] = None,
    leader: Annotated[
        list[str] | None, typer.Option(help="The leader arm's topic, in the order of --state.")
    ] = None,
    joints: Annotated[
        list[str] | None, typer.Option(help="A controller's joints in its order, as a,b,c.")
    ] = None,
    gripper: Annotated[
        list[str] | None, typer.Option(help="The joint that is the gripper in an arm's command.")
    ] = None,
    urdf: Annotated[
        Path | None, typer.Option(help="A URDF with joint ranges, in place of robot_description.")
    ] = None,
    as_json: Json = False,
    namespace: Namespace = None,
) -> None:
    """Draft the file that describes your robot, from its running drivers or a bag."""
    from chronos_policy_ros.autoconfig.generator import extract_notes, generate_robot_file
    from chronos_policy_ros.autoconfig.inputs import DraftOptions
    from chronos_policy_ros.autoconfig.sampling import sample_topics
    from chronos_policy_ros.autoconfig.urdf import read_urdf
    from chronos_policy_ros.data.rosbag.reader import find_bags
    from chronos_policy_ros.data.rosbag.real_time_factor import describe_real_time_factor

    if out.exists():
        raise ChronosError(f"{out} exists. Choose another --out, or remove it.")
    options = DraftOptions(
        state_topics=state or (),
        command_topics=command or (),
        leader_topics=leader or (),
        joint_orders=[order.replace(",", " ").split() for order in joints or ()],
        gripper_joints=gripper or (),
        urdf=read_urdf(urdf) if urdf else "",
    )
    if bag:
        first_bag = find_bags([bag])[0]
        types, samples = sample_topics(first_bag)
        note = describe_real_time_factor(first_bag.real_time_factor)
        text = generate_robot_file(types, samples, None, options, [note] if note else [])
    else:
        from chronos_policy_ros.ros.core.node_handle import NodeHandle
        from chronos_policy_ros.ros.introspection import topic_sampling

        with NodeHandle("_chronos_init") as node:
            types, samples = topic_sampling.sample_live_topics(node)
            subscribers = topic_sampling.query_command_subscribers(node, types)
        text = generate_robot_file(types, samples, subscribers, options)
    out.write_text(text, encoding="utf-8")
    notes = extract_notes(text)
    print_result(
        as_json,
        {"out": out, "notes": notes},
        f"Wrote {out}. Check every line, then run `chronos doctor`.",
        *(f"- {note}" for note in notes),
    )


@app.command()
def doctor(
    config: Config,
    model: OptionalModel = None,
    seconds: Annotated[float, typer.Option(min=1, max=600, help="How long to listen.")] = 3,
    as_json: Json = False,
    namespace: Namespace = None,
) -> None:
    """Check that the sensors, the controller and a model are ready. Nothing moves."""
    from chronos_policy_ros.ros.core.node_handle import NodeHandle
    from chronos_policy_ros.tools.doctor import Doctor

    with NodeHandle("_chronos_doctor") as node:
        results = Doctor(node, config, model).run_checks(seconds)
    errors = [row.problem for row in results if row.problem]
    header = ("", "Topic", "Hz", "Worst gap, ms", "Stamp age, ms", "Frame", "QoS", "")
    table = make_table(header, [(*row[:-1], "FAIL" if row.problem else "ok") for row in results])
    fields = {"ok": not errors, "rows": [row._asdict() for row in results]}
    print_result(as_json, fields, table, *(errors or ["All checks pass."]))
    raise typer.Exit(bool(errors))


@app.command()
def deploy(
    config: Config,
    model: OptionalModel = None,
    role: Annotated[str, typer.Option(help="all, or robot and server for two hosts.")] = "all",
    timing: Timing = "none",
    record: Annotated[
        Path | None, typer.Option(help="Record each run as an episode in this directory.")
    ] = None,
    allow_policy: Annotated[
        list[str] | None,
        typer.Option(help="Let `swap` load this policy, which is no bundle. Repeat it for each."),
    ] = None,
    namespace: Namespace = None,
) -> None:
    """Load a model and get ready to run it. Nothing moves until `chronos start`."""
    from chronos_policy_ros.ros.bringup.process_manager import ProcessManager
    from chronos_policy_ros.ros.bringup.processes import NodeOptions, list_deployment_processes

    options = NodeOptions(
        config=config,
        model=model,
        allow_policy=",".join(allow_policy or ()),
        timing=timing,
        record=record,
    )
    with ProcessManager(list_deployment_processes(options, role)) as stack:
        stderr_console.print(
            "In shadow. `chronos start` lets the arm move; Ctrl-C ends everything."
        )
        stack.wait()


@app.command()
def record(config: Config, out: Out, namespace: Namespace = None) -> None:
    """Record demonstrations. Each is called an episode, and is one ROS bag."""
    from chronos_policy_ros.ros.bringup.process_manager import ProcessManager
    from chronos_policy_ros.ros.bringup.processes import NodeOptions, list_recording_processes
    from chronos_policy_ros.ros.core.node_handle import NodeHandle
    from chronos_policy_ros.ros.core.parameters import declare_options
    from chronos_policy_ros.ros.nodes import recorder
    from chronos_policy_ros.ros.stop_socket import find_local_executors

    options = NodeOptions(config=config, out=out)
    processes = list_recording_processes(options)
    with NodeHandle("recorder") as node:
        # A running stack already has the cameras and the executor.
        is_stack_running = find_local_executors(node.resolve_name("executor"))
        with ProcessManager(() if is_stack_running else processes):
            node.stop_on_signals()
            recorder.main(node, declare_options(node, "recorder", dict(options)))


@app.command()
def monitor(
    terminal: Annotated[bool, typer.Option("--terminal", help="Metrics as text, for ssh.")] = False,
    seconds: Annotated[float, typer.Option(min=0, help="End after this long.")] = math.inf,
    as_json: Json = False,
    namespace: Namespace = None,
) -> None:
    """Watch the delays from sensor to arm, live."""
    from chronos_policy_ros.ros.client.telemetry_subscriber import TelemetrySubscriber

    if not (
        terminal or as_json or {"DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM"} & os.environ.keys()
    ):
        raise ChronosError("There is no display. Use --terminal.")
    subscriber = TelemetrySubscriber()
    with subscriber.connection:
        if terminal or as_json:
            stdout_console.stderr = as_json
            subscriber.show_in_terminal(3 if as_json and seconds == math.inf else seconds)
            metrics = subscriber.telemetry.compute_metrics()
            values = (
                {k: v for k, v in metrics._asdict().items() if not math.isnan(v)} if metrics else {}
            )
            print_result(as_json, values)
            return
        import pyqtgraph

        qt, panel = pyqtgraph.mkQApp(), subscriber.create_panel()
        panel.show()
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, lambda *_: qt.quit())
        if seconds < math.inf:
            panel.timer.singleShot(round(1000 * seconds), qt.quit)
        pyqtgraph.exec()


@app.command()
def trials(
    config: Config,
    model: Annotated[list[Path], typer.Option(help="A model. Repeat it for each.")],
    out: Out,
    timing: Annotated[
        list[str] | None,
        typer.Option(help="none, observation, delay200, perturbed or another. Repeat it for each."),
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, max=1000, help="Trials of each pair.")] = 10,
    home: Annotated[bool, typer.Option("--home", help="Home the arm before each trial.")] = False,
    as_json: Json = False,
    namespace: Namespace = None,
) -> None:
    """Compare models on a robot, without being told which is running."""
    from chronos_policy_ros.keys import KeyReader
    from chronos_policy_ros.monitor.trials import Trials
    from chronos_policy_ros.ros.bringup.process_manager import ProcessManager
    from chronos_policy_ros.ros.bringup.processes import NodeOptions, list_deployment_processes
    from chronos_policy_ros.ros.core.node_handle import NodeHandle
    from chronos_policy_ros.tools.trials import TrialRunner

    trials = Trials.open(out, model, timing or ["none"], repeats)
    for model_path, condition in set(trials.order):
        list_deployment_processes(NodeOptions(config=config, model=model_path, timing=condition))
    if trials.graded_count < len(trials.order):
        with ProcessManager() as stack, NodeHandle("trials") as node, KeyReader() as keys:
            trials = TrialRunner(node, stack, keys, config, out, home=home).run(trials)
    remaining = len(trials.order) - trials.graded_count
    # Intermediate scores would reveal to the operator which bundle is which.
    scores = [] if remaining else trials.compute_scores()
    header = (
        "Model",
        "Timing",
        "Trials",
        "Score",
        "95% interval",
        "Full",
        "Partial",
        "Failed",
        "Stack faults",
    )
    summary = (
        f"{remaining} trials are left. Repeat the command to go on."
        if remaining
        else make_table(header, scores)
    )
    print_result(
        as_json, {"left": remaining, "scores": [score._asdict() for score in scores]}, summary
    )


@app.command()
def messages() -> None:
    """Print where the stack's ROS messages are, for your own nodes."""
    from chronos_policy_ros.ros.core.typesupport import build_messages

    print(build_messages())
