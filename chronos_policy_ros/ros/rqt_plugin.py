"""The latency panel as an rqt plugin."""

from typing import Any

from rqt_gui_py.plugin import Plugin

from chronos_policy_ros.ros.client.telemetry_subscriber import TelemetrySubscriber


class LatencyPlugin(Plugin):  # type: ignore[misc]
    def __init__(self, context: Any) -> None:
        super().__init__(context)
        self.setObjectName("ChronosLatency")
        self._subscriber = TelemetrySubscriber()
        self._panel = self._subscriber.create_panel()
        context.add_widget(self._panel)

    def shutdown_plugin(self) -> None:
        self._panel.timer.stop()
        self._subscriber.connection.close()
