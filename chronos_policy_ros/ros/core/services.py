"""Service servers and clients, and the threads that run their callbacks."""

import threading
import time
from collections.abc import Callable
from typing import Any

from rclpy.callback_groups import MutuallyExclusiveCallbackGroup, ReentrantCallbackGroup
from rclpy.executors import MultiThreadedExecutor, SingleThreadedExecutor
from rclpy.task import Future

from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.ros.core.typesupport import load_interface_type

TRIGGER = "std_srvs/srv/Trigger"
# Service and goal callbacks block, and their own requests to other nodes need a free thread.
_THREAD_COUNT = 12


class ServiceHandle:
    def __init__(self, node: Any) -> None:
        self.node = node
        self.callback_group = ReentrantCallbackGroup()
        self.stopping = threading.Event()
        self._clients: dict[str, Any] = {}
        self._executor: Any = None

    def run_callbacks(self) -> None:
        """Run the node's callbacks on this thread until `stopping` is set."""
        self._stop_spinning()
        executor = SingleThreadedExecutor(context=self.node.context)
        executor.add_node(self.node)
        while not self.stopping.is_set():
            executor.spin_once(0.1)

    def spin(self) -> None:
        """Start the threads that run services and actions."""
        if self._executor is None:
            self._executor = MultiThreadedExecutor(_THREAD_COUNT, context=self.node.context)
            self._executor.add_node(self.node)
            self._spin_done = Future()
            self._spin_thread = threading.Thread(
                target=self._spin, args=[self._executor], daemon=True
            )
            self._spin_thread.start()

    def _stop_spinning(self) -> None:
        executor, self._executor = self._executor, None
        if executor:
            # A shutdown alone can miss a thread that is just about to wait.
            self._spin_done.set_result(None)
            executor.wake()
            self._spin_thread.join()
            executor.shutdown()

    def _spin(self, executor: Any) -> None:
        try:
            executor.spin_until_future_complete(self._spin_done)
        except Exception:
            # rqt's signal handler shuts down every context while this thread spins.
            if self.node.context.ok():
                # A node that no longer answers `stop` must not keep running.
                self.stopping.set()
                raise

    def create_service(
        self,
        name: str,
        handler: Callable[..., str],
        type_name: str = TRIGGER,
        *,
        reentrant: bool = False,
    ) -> None:
        """Create a service with a Trigger-like response. A ChronosError becomes its message.

        `handler` receives the request's fields as keyword arguments. Unless the service is
        `reentrant`, a request is queued until the previous one has been handled.
        """

        def handle_request(request: Any, response: Any) -> Any:
            fields = {key: getattr(request, key) for key in request.get_fields_and_field_types()}
            try:
                response.message, response.success = handler(**fields), True
            except ChronosError as error:
                response.message = str(error)
            return response

        # One request at a time, so that many checks cannot occupy the thread that a stop needs.
        group = self.callback_group if reentrant else MutuallyExclusiveCallbackGroup()
        self.node.create_service(
            load_interface_type(type_name), name, handle_request, callback_group=group
        )
        self.spin()

    def get_client(self, name: str, type_name: str = TRIGGER) -> Any:
        if name not in self._clients:
            service_type = load_interface_type(type_name)
            self._clients[name] = self.node.create_client(
                service_type, name, callback_group=self.callback_group
            )
            self.spin()
        return self._clients[name]

    def call(self, name: str, timeout_s: float = 10, **fields: Any) -> Any:
        """Return the response, or raise. Types other than Trigger need `get_client` first.

        A killed node stays listed and never responds, so the request is repeated for a new server.
        `timeout_s` applies to the discovery of a server, and then to each request.
        """
        client = self.get_client(name)
        resolved = self.node.resolve_service_name(name)
        done = threading.Event()
        futures = []
        requested_count = 0
        deadline_s = time.monotonic() + timeout_s
        while time.monotonic() < deadline_s:
            server_count = self._count_servers(resolved)
            requested_count = min(requested_count, server_count)
            if server_count > requested_count and client.service_is_ready():
                requested_count = server_count
                deadline_s = time.monotonic() + timeout_s
                futures.append(client.call_async(client.srv_type.Request(**fields)))
                futures[-1].add_done_callback(lambda _: done.set())
            # rclpy's own wait polls only every 250 ms, which is too slow for a stop.
            if done.wait(0.005):
                break
        for future in futures:
            client.remove_pending_request(future)
        for future in futures:
            if future.done():
                if not getattr(future.result(), "success", True):
                    raise ChronosError(future.result().message)
                return future.result()
        raise ChronosError(
            f"{resolved} does not answer. Check that its node runs, in this ROS domain and "
            "namespace."
        )

    def _count_servers(self, service: str) -> int:
        """Return the number of servers, or 1 on Humble, which cannot count them."""
        if hasattr(self.node, "count_services"):
            return int(self.node.count_services(service))
        return 1
