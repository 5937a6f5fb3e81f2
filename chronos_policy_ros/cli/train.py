"""Commands that create bundles."""

from pathlib import Path
from typing import Annotated

import typer

from chronos_policy_ros.cli.common import (
    BagsArgument,
    Config,
    Json,
    OptionalConfig,
    Out,
    SettingOverrides,
    print_result,
    write_html_page,
)
from chronos_policy_ros.console import make_table
from chronos_policy_ros.errors import ChronosError

app = typer.Typer()


@app.command()
def train(
    bags: BagsArgument,
    config: Config,
    out: Out,
    preset: Annotated[
        str | None, typer.Option(help="small (the default), middle or paper.")
    ] = None,
    start: Annotated[Path | None, typer.Option("--from", help="A model to continue from.")] = None,
    successes: Annotated[
        bool, typer.Option("--successes", help="Only episodes marked as a success.")
    ] = False,
    without: Annotated[
        list[str] | None, typer.Option(help="An episode to leave out. Repeat it for each.")
    ] = None,
    overrides: SettingOverrides = None,
    write: Annotated[
        bool,
        typer.Option(
            "--write", help="Raise the speed and acceleration limits that the episodes exceed."
        ),
    ] = False,
    as_json: Json = False,
) -> None:
    """Train a model on demonstrations. Repeat the command to resume."""
    from chronos_policy_ros.config.file import load_robot
    from chronos_policy_ros.training.config import make_training_config
    from chronos_policy_ros.training.parent_bundle import make_finetuning_config, open_parent

    robot = load_robot(config)
    if write and robot.from_dataset:
        raise ChronosError(
            f"--write: {config} has `from_dataset`, so its limits belong to no arm. Enter your "
            "arm's topics and limits and remove that key, or leave out --write."
        )
    parent = open_parent(start, robot) if start else None
    if parent is None:
        settings = make_training_config(preset or "small", overrides or ())
    elif preset:
        raise ChronosError("--from keeps its model's network. Leave out --preset.")
    else:
        settings = make_finetuning_config(parent, overrides or ())
    # Imported after the checks above, so that a mistake is refused before torch has loaded.
    from chronos_policy_ros.data.episodes.selection import EpisodeFilter
    from chronos_policy_ros.monitor.reports.training_report import render_training_report
    from chronos_policy_ros.training.train import train_policy
    from chronos_policy_ros.training.validation import ValidationMetrics

    selection = EpisodeFilter(successes, without or ())
    bundle = train_policy(robot, bags, out, settings, parent, selection, config if write else None)
    if bundle is None:
        return
    errors = bundle.manifest.record["held_out"]
    output: list[object] = [
        "No episode was held out, so the model is not validated. Start it slowly."
    ]
    if errors:
        held_out = ValidationMetrics(**errors)
        output = [make_table(*held_out.table), held_out.summary]
    page = out / "training.html"
    write_html_page(page, render_training_report(bundle, robot))
    print_result(
        as_json, {"out": out, "held_out": errors}, *output, f"Wrote {out}. {page} has plots."
    )


@app.command()
def export(
    model: Annotated[Path, typer.Option(help="The model to export again.")],
    out: Out,
    steps: Annotated[int | None, typer.Option(min=1, help="Denoising steps.")] = None,
    as_json: Json = False,
) -> None:
    """Make a model faster: tune it for this machine, or give it fewer steps."""
    from chronos_policy_ros.runtime.bundle.bundle import Bundle
    from chronos_policy_ros.training.export.bundle_writer import export_stored_bundle

    manifest = export_stored_bundle(Bundle.open(model), out, steps).manifest
    errors = manifest.record["error_percent_by_steps"]
    table = [make_table(("Steps", "Error, % of range"), errors.items())] if errors else []
    fields = {"out": out, "reduced": manifest.reduced, "error_percent_by_steps": errors}
    reduced = ", ".join(f"{name} ({precision})" for name, precision in manifest.reduced.items())
    print_result(
        as_json, fields, *table, f"Wrote {out}. In lower precision: {reduced or 'nothing'}."
    )


@app.command("import")
def import_(
    checkpoint: Annotated[Path, typer.Argument(help="The authors' .pt or .ckpt file.")],
    out: Out,
    config: OptionalConfig = None,
    verify: Annotated[
        Path | None, typer.Option(help="Requests and their expected actions, as .npz.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Convert a checkpoint that the paper's code has trained."""
    from chronos_policy_ros.config.file import load_robot
    from chronos_policy_ros.runtime.backends.base import FULL_PRECISION_TOLERANCE
    from chronos_policy_ros.training.upstream import converter

    bundle = converter.import_checkpoint(checkpoint, out, load_robot(config) if config else None)
    error = converter.verify_bundle(bundle, verify) if verify else None
    if error is not None and not error <= FULL_PRECISION_TOLERANCE:
        print_result(as_json, {"out": out, "max_error": error})
        raise ChronosError(
            f"{out} misses {verify} by {error:.2g}, and {FULL_PRECISION_TOLERANCE:g} is allowed. "
            "Do not use it, and check that both files are of one model."
        )
    error_note = f" Its largest error is {error:.2g}." if error is not None else ""
    print_result(as_json, {"out": out, "max_error": error}, f"Wrote {out}.{error_note}")
