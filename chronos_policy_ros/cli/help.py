"""The command list of `--help`, grouped by workflow stage, with an example for each command."""

from typing import Any

from typer.core import TyperGroup

STAGES = {
    "Try it in simulation": {
        "demo": "--task pivoting --episodes 3",
        "sim": "--rig camera_hz=30 --episodes 5",
        "collect": "--task conveyor --episodes 100 --out episodes",
        "eval": "--model model --task conveyor --timing combined",
    },
    "Set up your robot": {
        "init": "--out robot.yaml",
        "doctor": "--config robot.yaml --model model",
        "calibrate": "actuation waving --command /target_pose --state /current_pose",
    },
    "Get demonstrations": {
        "record": "--config robot.yaml --out episodes",
        "convert": "dataset --out converted",
        "inspect": "episodes --config robot.yaml --html episodes.html",
        "mark": "success",
    },
    "Make a model": {
        "train": "--config robot.yaml episodes --out model",
        "export": "--model model --out faster --steps 1",
        "import": "best.pt --config robot.yaml --out model",
    },
    "Run it": {
        "deploy": "--config robot.yaml --model model",
        "home": "",
        "start": "--speed 0.5",
        "stop": "",
        "take-over": "",
        "hand-back": "",
        "confirm-pose": "",
        "swap": "--model newer",
        "keys": "--speed 0.5",
    },
    "See how it went": {
        "monitor": "--terminal",
        "report": "flight --out report.html",
        "replay": "flight --model newer",
        "trials": "--config robot.yaml --model older --model newer --out trials",
    },
    "Measure and extend the stack": {
        "bench": "inference --model model",
        "reproduce": "--only conveyor",
        "corrections": "episodes --model model --out compared",
        "messages": "",
    },
}
EXAMPLES = {name: arguments for stage in STAGES.values() for name, arguments in stage.items()}


class StagedCommandGroup(TyperGroup):
    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        command = super().get_command(ctx, cmd_name)
        if command is not None:
            # Click does not wrap a paragraph that starts with \b.
            command.epilog = f"\b\nExample: chronos {cmd_name} {EXAMPLES[cmd_name]}".rstrip()
        return command

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, EXAMPLES))
        summaries = {name: self.commands[name].get_short_help_str(100) for name in EXAMPLES}
        for stage, names in STAGES.items():
            with formatter.section(stage):
                formatter.write_dl([(name.ljust(width), summaries[name]) for name in names])
