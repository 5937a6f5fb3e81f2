"""The `convert` command."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from chronos_policy_ros.cli.common import Json, Out, print_result
from chronos_policy_ros.errors import ChronosError

app = typer.Typer()
_COLUMNS = "KEY[:FIRST:LAST]"


@app.command()
def convert(
    source: Annotated[
        Path, typer.Argument(help="A LeRobot, Zarr or HDF5 dataset, or recorded episodes.")
    ],
    out: Out,
    to: Annotated[Literal["takes", "lerobot"], typer.Option(help="The output format.")] = "takes",
    action: Annotated[
        Literal["absolute", "delta", "velocity"] | None,
        typer.Option(help="The action type, if it cannot be inferred from the motion."),
    ] = None,
    unit: Annotated[
        Literal["radians", "degrees", "metres", "millimetres", "raw"] | None,
        typer.Option(help="The unit of the arm's state. raw leaves values unchanged."),
    ] = None,
    rotation: Annotated[
        Literal["axis-angle", "euler", "xyzw", "wxyz", "matrix-rows"] | None,
        typer.Option(help="The state's orientation format."),
    ] = None,
    state: Annotated[str | None, typer.Option(metavar=_COLUMNS, help="The arm's state.")] = None,
    action_key: Annotated[str | None, typer.Option(metavar=_COLUMNS, help="The actions.")] = None,
    gripper: Annotated[
        list[str] | None,
        typer.Option(metavar="INDEX", help="An action column that is a gripper, or `none`."),
    ] = None,
    observe: Annotated[
        list[str] | None,
        typer.Option(
            metavar=_COLUMNS,
            help="More columns to observe. With --to lerobot: a stream to add to the state.",
        ),
    ] = None,
    camera: Annotated[list[str] | None, typer.Option(help="Use only this camera.")] = None,
    height: Annotated[int | None, typer.Option(min=8, help="Shrink frames to this height.")] = None,
    fps: Annotated[
        float | None,
        typer.Option(min=0.5, max=1000, help="Rows per second. Replaces the timestamps."),
    ] = None,
    config: Annotated[
        Path | None, typer.Option(help="With --to lerobot: override the robot file.")
    ] = None,
    task: Annotated[
        list[str] | None,
        typer.Option(help="Convert only this task. With --to lerobot: every episode's prompt."),
    ] = None,
    shrink: Annotated[
        bool,
        typer.Option("--shrink", help="With --to lerobot: use the robot file's crop and size."),
    ] = False,
    as_json: Json = False,
) -> None:
    """Turn a dataset into demonstrations to train on, or yours into LeRobot's format."""
    if to == "lerobot":
        from chronos_policy_ros.data.convert.to_lerobot import convert_to_lerobot

        if action or unit or rotation or state or action_key or gripper or camera or height:
            raise ChronosError(
                "--to lerobot accepts only --config, --fps, --observe, --task and --shrink. "
                "Remove the rest."
            )
        if task and len(task) > 1:
            raise ChronosError("--to lerobot accepts one --task. Remove the others.")
        prompt = task[0] if task else ""
        result = convert_to_lerobot(source, out, config, fps, prompt, shrink, observe or ())
        next_step = f"Load it with LeRobotDataset(NAME, root='{out}')."
    else:
        from chronos_policy_ros.data.convert.schema.robot_schema import ConversionOptions
        from chronos_policy_ros.data.convert.to_rosbag import convert_to_rosbag

        if config or shrink:
            raise ChronosError("--config and --shrink need `--to lerobot`. Add that.")
        options = ConversionOptions(
            action=action,
            unit=unit,
            rotation=rotation,
            state=state,
            action_key=action_key,
            observe=observe or (),
            cameras=camera or (),
            rate_hz=fps,
            height=height,
            grippers=gripper or (),
            tasks=task or (),
        )
        result = convert_to_rosbag(source, out, options)
        next_step = f"Next: chronos inspect --config {out / 'robot.yaml'} {out / 'takes'}"
    skipped = [f"Skipped {name}: {reason}." for name, reason in result.skipped.items()]
    total = f"Wrote {result.episodes} episodes, {result.seconds:.1f} s, to {out}."
    print_result(as_json, result._asdict(), *result.decisions, *skipped, total, next_step)
