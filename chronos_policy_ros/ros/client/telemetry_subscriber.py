"""Subscription to a running stack's telemetry, for the panel and the terminal."""

import os
import time
from typing import Any

from rich.console import Group
from rich.live import Live
from rich.text import Text

from chronos_policy_ros.console import make_table, stdout_console
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.messages import TOPICS, ExecutorStatus
from chronos_policy_ros.monitor.telemetry import BUTTONS, TELEMETRY_TYPES, Telemetry
from chronos_policy_ros.ros.client.service_client import ServiceClient
from chronos_policy_ros.ros.core.namespaces import prefix_namespace
from chronos_policy_ros.ros.core.node_handle import NodeHandle
from chronos_policy_ros.ros.core.subscriptions import TypedSubscription


class TelemetrySubscriber:
    """Its subscriptions are best effort, so the stack never waits or resends for it."""

    def __init__(self) -> None:
        self.connection = NodeHandle(f"monitor_{os.getpid()}")
        self._subscriptions: list[TypedSubscription[Any]] = []
        self.select_stack(self.connection.namespace)

    def select_stack(self, namespace: str) -> Telemetry:
        """Switch to the stack in `namespace`, and discard the previous telemetry."""
        for subscription in self._subscriptions:
            self.connection.node.destroy_subscription(subscription.subscription)
        self.namespace = namespace
        self.telemetry = Telemetry()
        self._subscriptions = [
            TypedSubscription(
                self.connection,
                message_class,
                prefix_namespace(namespace, TOPICS[message_class]),
                reliable=False,
            )
            for message_class in TELEMETRY_TYPES
        ]
        self._client = ServiceClient(self.connection, namespace)
        self._client.discover(*BUTTONS)
        return self.telemetry

    def list_namespaces(self) -> list[str]:
        """Return the selected namespace, then the others in which an executor runs."""
        node = self.connection.node
        status = TOPICS[ExecutorStatus]
        namespaces = [
            topic.removesuffix(status) or "/"
            for topic, _ in node.get_topic_names_and_types()
            if topic.endswith(status) and node.count_publishers(topic)
        ]
        return list(dict.fromkeys([self.namespace, *sorted(namespaces)]))

    def poll(self) -> None:
        for subscription in self._subscriptions:
            for message, _ in subscription.take_messages():
                self.telemetry.add(message)

    def call(self, service: str) -> str:
        return self._client.try_call(service)

    def create_panel(self) -> Any:
        try:
            from chronos_policy_ros.monitor.panel import Panel
        except ImportError as error:
            raise ChronosError(
                "The panel needs pyqtgraph and Qt: `pip install 'chronos-policy-ros[monitor]'`, or "
                "use --terminal."
            ) from error
        return Panel(self.telemetry, self.poll, self.call, self)

    def show_in_terminal(self, seconds: float) -> None:
        end_s = time.monotonic() + seconds
        telemetry = self.telemetry
        with Live(console=stdout_console, auto_refresh=False) as live:
            while time.monotonic() < end_s:
                time.sleep(0.25)
                self.poll()
                display = Group(
                    Text(telemetry.format_headline()), make_table((), telemetry.format_rows())
                )
                live.update(display, refresh=True)
