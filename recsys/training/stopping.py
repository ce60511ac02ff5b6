"""Turning SIGTERM and Ctrl-C into a request that is met between steps."""

import signal
import threading
from pathlib import Path
from types import FrameType
from typing import Any, Self


class StoppedError(KeyboardInterrupt):
    """A signal has ended the run, which can be resumed. Like Ctrl-C, it passes an `except Exception`.

    Attributes:
        checkpoint: Where the run was saved.
    """

    checkpoint: Path

    def __init__(self, signal_number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(signal_number).name}")
        self.exit_status = 128 + signal_number


class StopRequest:
    """While this is entered, a signal only sets `signal_number`. A second Ctrl-C interrupts as usual."""

    def __init__(self) -> None:
        self.signal_number = 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *exception: object) -> None:
        while self._previous:
            signal.signal(*self._previous.popitem())

    def _note(self, number: int, frame: FrameType | None) -> None:
        # SIGTERM often comes twice: a scheduler sends one to each process, and torchrun adds its own.
        if number == self.signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal_number = number
