"""Commands that benchmark this stack against alternatives."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from chronos_policy_ros.cli.common import Episodes, Json, OptionalModel, Timing, print_result

if TYPE_CHECKING:
    from chronos_policy_ros.benchmarks.result import BenchmarkResult

app = typer.Typer()


@app.command()
def bench(
    name: Annotated[
        Literal[
            "inference",
            "steady",
            "ingest",
            "streaming",
            "overhead",
            "bags",
            "restart",
            "soak",
            "gpu",
            "loop",
        ],
        typer.Argument(help="The benchmark to run."),
    ],
    model: OptionalModel = None,
    seconds: Annotated[
        int, typer.Option(min=2, max=86_400, help="Duration of the run, or of the bag.")
    ] = 20,
    cameras: Annotated[int, typer.Option(min=1, max=8, help="Paper-size model: cameras.")] = 1,
    forces: Annotated[int, typer.Option(min=0, max=1024, help="Its force samples.")] = 0,
    raw: Annotated[bool, typer.Option("--raw", help="A bag of raw frames, not JPEG.")] = False,
    config: Annotated[Path | None, typer.Option(help="For loop: another robot file.")] = None,
    timing: Timing = "none",
    episodes: Episodes = 10,
    as_json: Json = False,
) -> None:
    """Time one part of the stack against a conventional implementation."""
    from chronos_policy_ros.benchmarks.result import describe_hardware
    from chronos_policy_ros.ros.bringup.sandbox import enter_sandbox

    if name == "gpu":
        from chronos_policy_ros.benchmarks import gpu

        result, reports = gpu.benchmark_gpu(model, cameras, forces)
        _print_result(name, result, as_json)
        gpu.raise_if_incorrect(reports)
    elif name in ("inference", "steady"):
        from chronos_policy_ros.benchmarks.inference import benchmark_inference

        _print_result(
            name, benchmark_inference(model, cameras, forces, steady=name == "steady"), as_json
        )
    elif name == "bags":
        from chronos_policy_ros.benchmarks.decoding import benchmark_decoding

        _print_result(name, benchmark_decoding(seconds, raw=raw), as_json)
    elif name == "loop":
        enter_sandbox()
        from chronos_policy_ros.benchmarks.lerobot_latency.benchmark import benchmark_loop_latency

        _print_result(name, benchmark_loop_latency(model, config, timing, episodes), as_json)
    else:
        enter_sandbox()
        from chronos_policy_ros.benchmarks import transport

        if name == "soak":
            fields = {**transport.run_soak_test(model, seconds), "hardware": describe_hardware()}
            print_result(as_json, fields, *(f"{key}: {value}" for key, value in fields.items()))
        elif name == "ingest":
            _print_result(name, transport.benchmark_ingest(seconds), as_json)
        elif name == "restart":
            _print_result(name, transport.benchmark_restart(model), as_json)
        elif name == "streaming":
            _print_result(name, transport.benchmark_streaming(model, seconds), as_json)
        else:
            _print_result(name, transport.benchmark_overhead(model, seconds), as_json)


def _print_result(name: str, result: "BenchmarkResult", as_json: bool) -> None:
    from chronos_policy_ros.benchmarks.result import describe_hardware

    ours, baseline, unit, details = result
    ratio = baseline / ours
    fields = {"ours": ours, "baseline": baseline, "ratio": ratio, "unit": unit}
    headline = (
        f"{name}: ours {ours:.4g}, baseline {baseline:.4g} {unit}. Ratio {ratio:.2f}, "
        f"on {describe_hardware()}."
    )
    lines = [f"{key}: {value}" for key, value in details.items()]
    print_result(as_json, {**fields, "hardware": describe_hardware(), **details}, headline, *lines)


@app.command()
def reproduce(
    out: Annotated[Path, typer.Option(help="For data, models and results.")] = Path("runs/paper"),
    only: Annotated[
        list[str] | None, typer.Option(help="Only this model. Repeat it for each.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Collect, train and evaluate the manual's tables. Repeat the command to resume."""
    from chronos_policy_ros.evaluation.paper.reproduce import evaluate_tables
    from chronos_policy_ros.evaluation.paper.tables import write_results

    evaluate_tables(out, only or ())
    files = {"tables": out / "results.md", "figure": out / "results.png"}
    print_result(
        as_json, files, write_results(out), f"Wrote {files['tables']} and {files['figure']}."
    )
