"""The manual names only what exists, and omits no hold reason, finding or key."""

import re
import shlex
from typing import get_args

import pytest
import typer
from pydantic import BaseModel
from ruamel.yaml import YAML

from chronos_policy_ros.cli.app import app
from chronos_policy_ros.cli.help import EXAMPLES
from chronos_policy_ros.config.base import Section
from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.config.streams import load_stream_classes
from chronos_policy_ros.execution.termination import NORMAL_REASONS, TerminationReason
from chronos_policy_ros.training.config import TrainingConfig
from fixtures.support import ROOT

PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
MANUAL = "\n".join(PAGES.values())
BLOCKS = re.findall(r"```(\w*)\n(.*?)```", MANUAL, re.DOTALL)
SPANS = re.findall(r"`([^`]+)`", re.sub(r"```.*?```", "", MANUAL, flags=re.DOTALL))
CODE_IDENTIFIERS = set(re.findall(r"\w+", " ".join([*SPANS, *(text for _, text in BLOCKS)])))
COMMANDS = typer.main.get_command(app)


def read_source(package=""):
    paths = (ROOT / "chronos_policy_ros" / package).rglob("*.py")
    return "\n".join(path.read_text() for path in paths)


def get_flags(command):
    return {
        "--help",
        "--ros-args",
        *(flag for parameter in command.params for flag in parameter.opts),
    }


def find_unknown_arguments(line):
    """Return the unknown commands, flags and settings in `line`, the text after `chronos`."""
    command, allowed, unknown = COMMANDS, get_flags(COMMANDS), []
    arguments = shlex.split(line.partition("--ros-args")[0], comments=True)
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        if argument.startswith("--"):
            unknown += [argument] if argument.partition("=")[0] not in allowed else []
        elif previous == "--set":
            unknown += (
                [argument] if argument.partition("=")[0] not in TrainingConfig.model_fields else []
            )
        elif hasattr(command, "commands") and not previous.startswith("--") and argument.islower():
            if argument not in command.commands:
                return [argument]
            command = command.commands[argument]
            allowed |= get_flags(command)
    return unknown


def collect_robot_file_keys():
    """Return the keys of every robot file section. Stream types and presets are subclasses."""

    def iter_model_classes(annotation):
        if isinstance(annotation, type) and issubclass(annotation, BaseModel):
            yield annotation
        for argument in get_args(annotation):
            yield from iter_model_classes(argument)

    keys, pending, seen = set(), [Robot], {Section}
    while pending:
        if (section := pending.pop()) not in seen:
            seen.add(section)
            pending += section.__subclasses__()
            for name, field in section.model_fields.items():
                keys.add(name)
                pending += iter_model_classes(field.annotation)
    return keys


@pytest.fixture(scope="module")
def keys():
    """Import the lazily loaded stream types and presets before collecting the keys."""
    load_stream_classes()
    for path in ROOT.glob("config/*.yaml"):
        load_robot(path)
    return collect_robot_file_keys()


def test_unknown_commands_flags_and_settings_are_detected():
    assert find_unknown_arguments("trian") == ["trian"]
    assert find_unknown_arguments("calibrate arm") == ["arm"]
    assert find_unknown_arguments("train bags --epochs 3 --set step=3") == [
        "--epochs",
        "step=3",
    ]


def test_every_command_flag_and_setting_in_the_manual_and_the_help_exists():
    shell = [
        line
        for language, text in BLOCKS
        if language in ("sh", "bash")
        for line in text.replace("\\\n", " ").splitlines()
    ]
    matches = (
        re.match(r"(?:chronos|\./run) (?!test)(.*)", line, re.DOTALL) for line in shell + SPANS
    )
    lines = [match[1] for match in matches if match]
    lines += [f"{name} {arguments}" for name, arguments in EXAMPLES.items()]
    assert len(lines) > 100
    assert {line: unknown for line in lines if (unknown := find_unknown_arguments(line))} == {}


def test_every_command_is_in_the_help_and_the_manual():
    assert set(COMMANDS.commands) == set(EXAMPLES)
    assert {name for name in EXAMPLES if not re.search(rf"(chronos |`){name}\b", MANUAL)} == set()


def test_every_option_has_help():
    commands = [*COMMANDS.commands.values(), *COMMANDS.commands["calibrate"].commands.values()]
    visible = [
        (command, option) for command in commands for option in command.params if not option.hidden
    ]
    assert [(command.name, option.name) for command, option in visible if not option.help] == []


def test_every_hold_is_explained_and_has_a_remedy():
    holds = set(TerminationReason) - {TerminationReason.NONE, *NORMAL_REASONS}
    assert len(holds) > 15
    for page in ("safety", "troubleshooting"):
        rows = re.findall(r"^\| `(\w+)` \|", PAGES[ROOT / f"docs/{page}.md"], re.MULTILINE)
        assert set(rows) == holds


def test_every_finding_is_explained():
    codes = set(re.findall(r'(?:Finding|\.count_error)\(\s*"(\w+)"', read_source("data")))
    assert len(codes) > 15
    assert {code for code in codes if f"`{code}`" not in PAGES[ROOT / "docs/recording.md"]} == set()


def test_every_key_and_setting_is_in_the_manual(keys):
    assert len(keys) > 80
    assert (keys | set(TrainingConfig.model_fields)) - CODE_IDENTIFIERS == set()


def test_every_key_in_the_manual_exists(keys):
    def iter_keys(data, parent=""):
        for key, value in data.items() if isinstance(data, dict) else ():
            if parent not in ("streams", "arms", "groups", "joints_rad", "joint_range_rad"):
                yield key
            yield from iter_keys(value, key)

    yaml = YAML(typ="safe")
    yaml.allow_duplicate_keys = True  # A block may show several ways to write one key.
    files = (yaml.load(text) for language, text in BLOCKS if language == "yaml")
    # Skip policy files, which have a `model` key and another schema.
    used = {key for data in files if "model" not in data for key in iter_keys(data)}
    for page in ("robot-file", "sensors", "controllers"):
        text = PAGES[ROOT / f"docs/{page}.md"]
        for table in re.findall(r"^\| (?:Top-level key|Key) \|.*?\n\n", text, re.M | re.S):
            for cell in re.findall(r"^\| (.*?) \|", table, re.MULTILINE):
                used |= {span.split(".")[-1] for span in re.findall(r"`([a-z_.0-9]+)`", cell)}
    assert len(used) > 80
    assert used - keys == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_every_link_resolves(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / file).resolve() if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert anchor in slugs, f"{file}#{anchor}"
