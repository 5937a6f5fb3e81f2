"""The simulated tasks. Importing this table does not import MuJoCo.

A task is one module with its scene, its expert and a `TaskSpec`, and one entry in `TASKS`. Its
robot file and its bundle have the module's name: `config/NAME.yaml` and `models/NAME`.
"""

TASKS = {
    "conveyor": "conveyor:CONVEYOR",
    "conveyor-varying": "conveyor:VARYING",
    "conveyor-flawless": "conveyor:FLAWLESS",
    "conveyor-waiting": "conveyor:WAITING",
    "conveyor-stiff": "conveyor:STIFF",
    "pivoting": "pivoting:PIVOTING",
    "cup": "cup:CUP",
    "peg": "peg:PEG",
}
"""For each task name, `module:attribute` of its `TaskSpec` in this package."""
