"""Single key presses from a terminal, or characters from a pipe."""

import os
import select
import sys
import termios
import time
import tty


class KeyReader:
    def __enter__(self) -> "KeyReader":
        self._descriptor = sys.stdin.fileno()
        self.interactive, self.at_eof = os.isatty(self._descriptor), False
        if self.interactive:
            self._settings = termios.tcgetattr(self._descriptor)
            tty.setcbreak(self._descriptor)
        return self

    def __exit__(self, *_: object) -> None:
        if self.interactive:
            termios.tcsetattr(self._descriptor, termios.TCSAFLUSH, self._settings)

    def discard_pending(self) -> None:
        """Discard buffered input, so that a key pressed before a prompt does not answer it."""
        if self.interactive:
            termios.tcflush(self._descriptor, termios.TCIFLUSH)

    def read_key(self, timeout_s: float = 0) -> str:
        """Return the next key in lower case, or "" if none arrives within `timeout_s`."""
        if self.at_eof:
            time.sleep(timeout_s)
        elif select.select([self._descriptor], [], [], timeout_s)[0]:
            key = os.read(self._descriptor, 1)
            self.at_eof = not key
            return key.decode(errors="ignore").lower()
        return ""
