"""A node's log, on its console and on /rosout."""

import inspect
import queue
import threading
from typing import Any


class NodeLogger:
    """Writes on a thread, so that neither rclpy nor a blocked terminal delays a loop."""

    def __init__(self, logger: Any) -> None:
        self._logger = logger
        self._lines: queue.SimpleQueue[tuple[str, str] | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write_lines, daemon=True)
        self._writer.start()

    def info(self, text: str) -> None:
        self._lines.put(("info", text))

    def warning(self, text: str) -> None:
        self._lines.put(("warning", text))

    def error(self, text: str) -> None:
        self._lines.put(("error", text))

    def close(self) -> None:
        """Block until every line is written."""
        self._lines.put(None)
        self._writer.join()

    def _write_lines(self) -> None:
        # rclpy inspects each caller's frame. The first inspection reads every module's path, which
        # would otherwise compete with the executor's loop at the start of its first run.
        if frame := inspect.currentframe():
            inspect.getframeinfo(frame)
        for severity, text in iter(self._lines.get, None):
            # rclpy binds each call site to the severity that it first logged with.
            if severity == "info":
                self._logger.info(text)
            elif severity == "warning":
                self._logger.warning(text)
            else:
                self._logger.error(text)
