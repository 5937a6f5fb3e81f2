"""Isolation, and a policy server on another host."""

import math
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from xml.etree import ElementTree

import pytest

from chronos_policy_ros.monitor.run_log.analysis import RunLogAnalysis
from chronos_policy_ros.ros.bringup.processes import list_deployment_processes
from chronos_policy_ros.sim.processes import make_sim_options, make_sim_process
from fixtures.live import LOW_RATE_SIM_CONFIG, QUICK_SEED, make_ros2_command, write_hover_config
from fixtures.namespaces import create_two_hosts, make_multicast_environment
from fixtures.support import CHRONOS, ROOT, make_shifted_clock, wait_until

PROBE = [sys.executable, ROOT / "test/fixtures/network_probes.py"]


@contextmanager
def run_process(command, **options):
    with subprocess.Popen(command, text=True, **options) as child:
        try:
            yield child
        finally:
            child.terminate()


@pytest.fixture(params=["demo", "launch"])
def episode_command(request, tmp_path):
    config = write_hover_config(tmp_path / "robot.yaml")
    if request.param == "demo":
        arguments = ["--episodes", "1", "--seed", str(QUICK_SEED), "--rig", LOW_RATE_SIM_CONFIG]
        return [*CHRONOS, "demo", *arguments, "--config", config, "--out", tmp_path]
    arguments = [
        "episodes:=1",
        f"seed:={QUICK_SEED}",
        f"rig:={LOW_RATE_SIM_CONFIG}",
        "namespace:=cell",
    ]
    return [
        *make_ros2_command("launch"),
        ROOT / "launch/sim.launch.py",
        *arguments,
        f"config:={config}",
    ]


def assert_episode_completes(command, **options):
    """Run `command`, and assert that one episode ends without a hold."""
    result = subprocess.run(command, capture_output=True, text=True, timeout=180, **options)
    output = result.stdout + result.stderr
    assert result.returncode == 0, output
    assert "Episode 1" in output
    assert "Holding" not in output and "Traceback" not in output, output


def test_simulation_sends_no_packet_off_host_and_reaches_no_controller(episode_command):
    env = make_multicast_environment() | {"ROS_DOMAIN_ID": "0", "ROS_STATIC_PEERS": "10.213.0.2"}
    with create_two_hosts() as link:
        robot_host, controller_command = link.command_prefixes[0], [*PROBE, "targets"]
        local = env | {"ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST", "ROS_STATIC_PEERS": ""}
        with run_process(
            [*robot_host, *controller_command], env=local, stdout=subprocess.PIPE
        ) as controller:
            controller.stdout.readline()
            assert_episode_completes([*robot_host, *episode_command], env=env)
            controller.terminate()
            assert controller.stdout.read().strip() == "0"
        assert link.packets[0] == 0
        # Control case: an ordinary node does send packets on the link.
        with run_process([*robot_host, *controller_command], env=env, stdout=subprocess.DEVNULL):
            wait_until(lambda: link.packets[0])


def test_dds_profile_delivers_large_images_and_sends_no_packet_off_host():
    profile = str(ROOT / "config/fastdds.xml")
    env = make_multicast_environment() | {
        "FASTDDS_DEFAULT_PROFILES_FILE": profile,
        "FASTRTPS_DEFAULT_PROFILES_FILE": profile,
        "ROS_LOCALHOST_ONLY": "1",
        "ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST",
    }
    camera = make_sim_process(
        "synthetic_drivers", make_sim_options(task="conveyor", streams="camera")
    )
    with (
        create_two_hosts() as link,
        run_process([*link.command_prefixes[0], *camera.command], env=env),
    ):
        command = [*link.command_prefixes[0], *PROBE, "images"]
        assert subprocess.check_output(command, env=env, text=True).strip() == "59"
        assert link.packets[0] == 0


def test_dds_profiles_add_no_network_transport():
    """Humble keeps a profile's transports beside its loopback one, whatever ROS_LOCALHOST_ONLY."""
    for profile in ROOT.glob("config/*.xml"):
        types = ElementTree.parse(profile).iterfind(".//{*}transport_descriptor/{*}type")
        assert [element.text for element in types] == ["SHM"]


def test_server_clock_offset_has_no_effect(tmp_path):
    config, run_log = write_hover_config(tmp_path / "robot.yaml"), tmp_path / "flight"
    options = make_sim_options(
        "conveyor", config, rig=LOW_RATE_SIM_CONFIG, episodes=1, seed=QUICK_SEED, out=run_log
    )
    # Namespaces share /dev/shm, so shared memory would bypass the link.
    env = make_multicast_environment() | {"FASTDDS_BUILTIN_TRANSPORTS": "UDPv4"}
    shifted, shift_ns = make_shifted_clock(tmp_path)
    # Another host's monotonic clock has another zero too.
    clock_prefix = ["unshare", "--time", "--monotonic", "1000", "env"]
    clock_prefix += [f"{name}={value}" for name, value in shifted.items()]
    (server,) = list_deployment_processes(options, "server")
    with create_two_hosts(0.02) as link, ExitStack() as nodes:
        robot_host, server_host = link.command_prefixes
        for process in (
            make_sim_process("sim", options.model_copy(update={"episodes": 0})),
            *list_deployment_processes(options, "robot"),
        ):
            nodes.enter_context(run_process([*robot_host, *process.command], env=env))
        for offset_s in (5, -5):
            shift_ns[0] = offset_s * 10**9
            with run_process([*server_host, *clock_prefix, *server.command], env=env):
                assert_episode_completes(
                    [*robot_host, *make_sim_process("episodes", options).command], env=env
                )
    analysis = RunLogAnalysis(run_log)
    assert {status.reason for status in analysis.final_statuses.values()} == {"stopped"}
    first_ns, second_ns = sorted(analysis.runs)
    for begin_ns, end_ns in ((first_ns, second_ns), (second_ns, math.inf)):
        requests = [r for r in analysis.requests if begin_ns < r.report.usable_ns < end_ns]
        # A busy machine only adds time, so the quickest request shows the link's own delay.
        assert min(r.stages_ms[1] for r in requests) == pytest.approx(20, abs=5)
        # A starved simulation sends its samples up to 100 ms late.
        assert 15 < min(r.delivery_ms["pose"] for r in requests) < 150
