"""The manual's example class on the simulated arm, over ROS 2."""

import psutil

from chronos_policy_ros.config.file import load_robot
from fixtures.live import start_live_stack, write_long_timeout_config
from fixtures.support import ROOT


def test_example_moves_arm_and_worker_hang_or_crash_causes_hold(tmp_path):
    config = write_long_timeout_config(tmp_path / "robot.yaml", {"policy.server_timeout_s": 2})
    with start_live_stack(config=config, model=ROOT / "examples/circle.py:Circle") as live:
        live.wait_until_ready()
        server = psutil.Process(live.stack.running["policy_server"].pid)
        (worker,) = server.children()
        for inject_fault, recover, message in (
            (worker.suspend, worker.resume, "has not answered"),
            (worker.kill, lambda: None, "has ended with status -9"),
        ):
            live.start_moving()
            inject_fault()
            live.wait_for_run_end()
            assert live.statuses[-1].reason == "policy_failed"
            assert message in live.statuses[-1].message
            live.check_limits(load_robot(config).arms["arm"].limits)
            recover()
            live.wait_until_ready()
        (worker,) = server.children()
    assert not worker.is_running()
