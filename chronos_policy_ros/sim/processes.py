"""The processes of the simulation and the benchmarks."""

from pathlib import Path
from typing import Any

from chronos_policy_ros.ros.bringup.processes import (
    NodeOptions,
    NodeProcess,
    list_deployment_processes,
    parse_options,
)
from chronos_policy_ros.sim.config import (
    DEFAULT_LOOK,
    SimConfig,
    get_task_model,
    get_task_robot_file,
    validate_look,
)


def make_sim_process(name: str, options: NodeOptions) -> NodeProcess:
    """Return the process of the node `name` in this package."""
    return NodeProcess(name, options, "chronos_policy_ros.sim.nodes")


def make_sim_options(
    task: str, config: Path | str | None = None, model: Path | str | None = None, **options: Any
) -> NodeOptions:
    """Return validated options. `config` and `model` default to the task's shipped ones."""
    SimConfig.parse(options.get("rig", ""))
    validate_look(options.get("look") or DEFAULT_LOOK)
    shipped_config = get_task_robot_file(task)  # Raises for an unknown task.
    config, model = config or shipped_config, model or get_task_model(task)
    return parse_options({"task": task, "config": config, "model": model, **options})


def make_sim_processes(options: NodeOptions) -> list[NodeProcess]:
    """Return the processes of the simulator and of the whole stack."""
    # The simulator would demonstrate `episodes` itself, but here the policy commands the arm.
    return [
        make_sim_process("sim", options.model_copy(update={"episodes": 0})),
        *list_deployment_processes(options),
    ]
