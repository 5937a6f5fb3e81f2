"""Starting and stopping processes without `ros2 launch`."""

import os
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence

from chronos_policy_ros.errors import ChronosError, NodeEndedError
from chronos_policy_ros.ros.bringup.processes import NodeProcess
from chronos_policy_ros.ros.core.namespaces import get_shared_ros_args
from chronos_policy_ros.ros.core.shared_memory import remove_dead_segments
from chronos_policy_ros.ros.core.typesupport import require_ros

_TERMINATE_TIMEOUT_S = 10


class ProcessManager:
    def __init__(self, processes: Iterable[NodeProcess] = (), ros_args: Sequence[str] = ()) -> None:
        """Start `processes`. Every process receives `ros_args`."""
        require_ros()
        self._ros_args = [*ros_args, *get_shared_ros_args()]
        self.running: dict[str, subprocess.Popen[bytes]] = {}
        for process in processes:
            self.start(process)

    def start(
        self, process: NodeProcess, extra: Sequence[str] = (), env: Mapping[str, str] | None = None
    ) -> None:
        # A new session, so that Ctrl-C reaches only the parent, which stops the nodes in order.
        self.running[process.name] = subprocess.Popen(
            [*process.command, *extra, *self._ros_args],
            stdin=subprocess.DEVNULL,
            stdout=sys.__stderr__,
            env=env,
            start_new_session=True,
        )

    def check(self) -> None:
        for name, child in self.running.items():
            if (code := child.poll()) is not None:
                error_class = NodeEndedError if code == 1 else ChronosError
                raise error_class(f"The {name} node has ended with status {code}. Start again.")

    def wait(self) -> None:
        """Block until a node exits, then raise."""
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
        self.check()

    def stop(self, *names: str) -> None:
        children = [self.running.pop(name) for name in names if name in self.running]
        for child in children:
            child.terminate()
        for child in children:
            try:
                child.wait(_TERMINATE_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                child.kill()
                child.wait()
        remove_dead_segments()

    def __enter__(self) -> "ProcessManager":
        return self

    def __exit__(self, *_: object) -> None:
        """Stop the executor first, since it needs its sensors to bring the arm to rest."""
        self.stop("executor")
        self.stop(*self.running)
