"""The latency panel, for rqt and for `chronos monitor`."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np
import pyqtgraph
from pyqtgraph.Qt import QtCore, QtWidgets

from chronos_policy_ros.messages import HOME, OPERATOR, POLICY, ExecutorState
from chronos_policy_ros.monitor.telemetry import BUTTONS, STAGES, Telemetry
from chronos_policy_ros.monitor.timeline import COLOURS, compute_bars
from chronos_policy_ros.timing.units import MS, SECOND

FRAME_MS = 50
_METRICS_EVERY_FRAMES = 10
_TIMELINE_ROWS = 10
_STATE_COLOURS = {
    POLICY: "#009e73",
    OPERATOR: "#0072b2",
    HOME: "#8e5a9b",
    ExecutorState.STOPPING: "#b87900",
    ExecutorState.HOLD: "#d55e00",
}
_STAGE_COLOURS = ("#0072b2", "#e69f00", "#cc79a7", "#56b4e9", "#009e73")


def _create_plot(title: str, unit: str) -> Any:
    plot = pyqtgraph.PlotWidget(background="w", title=title, enableMenu=False)
    plot.setMouseEnabled(False, False)
    plot.hideButtons()
    plot.setTitle(title, color="#222")
    for side in ("left", "bottom"):
        plot.getAxis(side).setTextPen("#444")
    plot.setLabel("bottom", unit, color="#444")
    return plot


def _create_label() -> Any:
    label = QtWidgets.QLabel()
    label.setTextFormat(QtCore.Qt.TextFormat.PlainText)
    return label


class StackSelector(Protocol):
    """The running stacks that the user can select in the panel."""

    def list_namespaces(self) -> list[str]:
        """Return their namespaces, with the selected one first."""

    def select_stack(self, namespace: str) -> Telemetry: ...


class Panel(QtWidgets.QWidget):  # type: ignore[misc]
    """`poll` updates `telemetry`. `call` calls a service of `BUTTONS` and returns its reply."""

    def __init__(
        self,
        telemetry: Telemetry,
        poll: Callable[[], None],
        call: Callable[[str], str],
        stacks: StackSelector | None = None,
    ) -> None:
        super().__init__()
        self.setWindowTitle("Chronos Latency")
        self.setMinimumSize(1040, 620)
        self._telemetry = telemetry
        self._poll = poll
        self._call = call
        self._stacks = stacks
        self._thread_pool = ThreadPoolExecutor(len(BUTTONS))
        self._replies: dict[str, Future[str]] = {}
        self._last_drawn: Any = None
        self.frame_count = 0
        self.headline, self.reply_label, self.metric_names, self.metric_values = (
            _create_label() for _ in range(4)
        )
        self.headline.setWordWrap(True)
        self.buttons = {
            service: QtWidgets.QPushButton(service.replace("_", " ").capitalize())
            for service in BUTTONS
        }
        top, side = QtWidgets.QHBoxLayout(), QtWidgets.QHBoxLayout()
        self.namespace_selector = QtWidgets.QComboBox(toolTip="The stack's namespace")
        self.namespace_selector.setFocusPolicy(QtCore.Qt.FocusPolicy.NoFocus)
        self.namespace_selector.setSizeAdjustPolicy(
            QtWidgets.QComboBox.SizeAdjustPolicy.AdjustToContents
        )
        self._list_stacks()
        self.namespace_selector.currentTextChanged.connect(self._select_stack)
        top.addWidget(self.namespace_selector)
        top.addWidget(self.headline, 1)
        for service, button in self.buttons.items():
            # An accidental key press must not start the arm.
            button.setFocusPolicy(QtCore.Qt.FocusPolicy.NoFocus)
            button.clicked.connect(lambda _=False, service=service: self._call_service(service))
            top.addWidget(button)
        for label in (self.metric_names, self.metric_values):
            side.addWidget(label, 0, QtCore.Qt.AlignmentFlag.AlignTop)
        legend = QtWidgets.QLabel(
            " &nbsp; ".join(f'<span style="color:{c}">■</span> {n}' for n, c in COLOURS.items())
        )
        grid = QtWidgets.QGridLayout(self)
        grid.addLayout(top, 0, 0, 1, 3)
        grid.addWidget(self._create_timeline_plot(), 1, 0, 1, 2)
        grid.addWidget(legend, 2, 0, 1, 2, QtCore.Qt.AlignmentFlag.AlignHCenter)
        grid.addWidget(self._create_latency_plot(), 3, 0)
        grid.addWidget(self._create_stage_plot(), 3, 1)
        grid.addLayout(side, 1, 2, 3, 1)
        grid.addWidget(self.reply_label, 4, 0, 1, 3)
        self.timer = QtCore.QTimer(self, timeout=self.refresh)
        self.timer.setTimerType(QtCore.Qt.TimerType.PreciseTimer)
        self.timer.start(FRAME_MS)

    def _create_timeline_plot(self) -> Any:
        plot = _create_plot("Latest requests", "ms from the newest request")
        plot.hideAxis("left")
        plot.setRange(xRange=(-1300, 900), yRange=(-0.7, _TIMELINE_ROWS - 0.3), padding=0)
        plot.invertY()
        self.curves = {}
        for name, colour in reversed(COLOURS.items()):
            pen = pyqtgraph.mkPen(colour, width=4)
            self.curves[name] = pyqtgraph.PlotCurveItem(
                pen=pen, connect="pairs", skipFiniteCheck=True
            )
            plot.addItem(self.curves[name], ignoreBounds=True)
        return plot

    def _create_latency_plot(self) -> Any:
        plot = self._latency_plot = _create_plot(
            'Latency in ms: <font color="#d55e00">actual</font> and '
            '<font color="#0072b2">estimated</font>',
            "s (shaded: the trained range)",
        )
        plot.setXRange(-15, 0, padding=0)
        self._trained = pyqtgraph.LinearRegionItem(
            (0, 0), "horizontal", brush="#e3f4ee", movable=False, pen="#b5dfd0"
        )
        self._trained.setZValue(-10)
        plot.addItem(self._trained)
        self._actual = plot.plot(pen="#d55e00")
        self._estimated = plot.plot(pen="#0072b2")
        return plot

    def _create_stage_plot(self) -> Any:
        plot = self._stage_plot = _create_plot("Median by stage", "ms")
        plot.getAxis("left").setTicks([list(enumerate(STAGES))])
        plot.invertY()
        self._bars = pyqtgraph.BarGraphItem(
            x0=0,
            y=range(5),
            height=0.6,
            width=[0] * 5,
            brushes=_STAGE_COLOURS,
            pen=pyqtgraph.mkPen(None),
        )
        plot.addItem(self._bars)
        return plot

    def _list_stacks(self) -> None:
        """Add new stacks and remove none, so that the selection never changes by itself."""
        if self._stacks:
            for namespace in self._stacks.list_namespaces():
                if self.namespace_selector.findText(namespace) < 0:
                    self.namespace_selector.addItem(namespace)

    def _select_stack(self, namespace: str) -> None:
        assert self._stacks
        self._telemetry = self._stacks.select_stack(namespace)
        self._replies.clear()
        self.reply_label.clear()
        for curve in (*self.curves.values(), self._actual, self._estimated):
            curve.setData([], [])
        self._bars.setOpts(width=[0] * len(STAGES))
        self._show_metrics()

    def _call_service(self, service: str) -> None:
        """Allow one call per button, so that starts cannot queue and a stop always has a thread."""
        if service not in self._replies:
            self._replies[service] = self._thread_pool.submit(self._call, service)

    def refresh(self) -> None:
        self._poll()
        self.frame_count += 1
        self._show_state()
        requests = list(self._telemetry.requests)
        if requests and requests[-1] is not self._last_drawn:
            self._last_drawn = requests[-1]
            bars = compute_bars(requests[-_TIMELINE_ROWS:], requests[-1].chunk.request_ns)
            for name, rows in bars.items():
                self.curves[name].setData(rows[:, :2].ravel(), rows[:, 2].repeat(2))
        if self.frame_count % _METRICS_EVERY_FRAMES == 1:
            self._show_metrics()
            self._list_stacks()

    def _show_state(self) -> None:
        status, silent = self._telemetry.executor, self._telemetry.has_timed_out
        text = self._telemetry.format_headline()
        if text != self.headline.text():
            state = status.state if status and not silent else ""
            if status and state == ExecutorState.RUNNING:
                state = status.driver
            colour = _STATE_COLOURS.get(state, "#59636e")
            self.headline.setStyleSheet(
                f"background:{colour}; color:white; padding:6px; font-weight:bold"
            )
            self.headline.setText(text)
        for service in [service for service, reply in self._replies.items() if reply.done()]:
            self.reply_label.setText(self._replies.pop(service).result())

    def _show_metrics(self) -> None:
        telemetry = self._telemetry
        rows = telemetry.format_rows()
        metrics, server = telemetry.compute_metrics(), telemetry.server
        for label, column in ((self.metric_names, 0), (self.metric_values, 1)):
            label.setText("\n\n".join(row[column] for row in rows))
            # A column only grows, so that the plots do not shift with each new value.
            label.setMinimumWidth(max(label.minimumWidth(), label.sizeHint().width()))
        if metrics is None or server is None:
            return
        requests, trained_ms = telemetry.requests, server.max_start_delay_ns / MS
        times_s = [(r.chunk.request_ns - requests[-1].chunk.request_ns) / SECOND for r in requests]
        actual_ms = [request.latency_ms for request in requests]
        self._actual.setData(times_s, actual_ms)
        self._estimated.setData(times_s, [r.chunk.estimate_ns / MS for r in requests])
        self._trained.setRegion((0, trained_ms))
        # Ranges in steps of 50 ms, so that the axes are rarely drawn again.
        self._latency_plot.setYRange(0, 50 * (max(trained_ms, *actual_ms) // 50 + 1), padding=0)
        widths = np.nan_to_num([getattr(metrics, f"{stage}_ms") for stage in STAGES])
        self._bars.setOpts(width=widths)
        self._stage_plot.setXRange(0, 50 * (widths.max() // 50 + 1), padding=0)
