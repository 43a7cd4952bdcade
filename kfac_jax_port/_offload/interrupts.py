"""Holding back Ctrl-C until the code that it interrupts can stop."""

import contextlib
import functools
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from types import FrameType


class Interrupts:
    """Keeps what the handlers of SIGINT and SIGTERM raise. The handlers themselves run as usual."""

    def __init__(self) -> None:
        self._error: BaseException | None = None
        self._is_released = False
        self._signals: socket.socket | None = None  # gets each signal's number as soon as it arrives
        self._received = b""

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Raises the first such exception at the end of the block, and not inside it."""
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():  # no other thread runs handlers
                for number in (signal.SIGINT, signal.SIGTERM):
                    if callable(handler := signal.getsignal(number)):
                        stack.callback(signal.signal, number, handler)
                        signal.signal(number, functools.partial(self._handle, handler))
                    if handler is signal.default_int_handler and number == signal.SIGINT:
                        stack.enter_context(self._listening())
            yield
        self.check()

    @contextlib.contextmanager
    def released(self) -> Iterator[None]:
        """Inside `held`, a block that may be interrupted anywhere."""
        self._is_released = True
        try:
            yield
        finally:
            self._is_released = False

    def is_pending(self) -> bool:
        """Whether the block of `held` is going to end in an exception. Any thread may ask."""
        self._receive()
        return self._error is not None or signal.SIGINT in self._received

    def check(self) -> None:
        """Raises the exception that is held, if there is one."""
        if self._error is None and signal.SIGINT in self._received:
            self._error = KeyboardInterrupt()
        if self._error is not None:
            raise self._error

    def _handle(self, handler: Callable[..., object], number: int, frame: FrameType | None) -> None:
        try:
            handler(number, frame)
        except BaseException as error:
            if self._is_released:
                raise
            self._error = self._error or error

    @contextlib.contextmanager
    def _listening(self) -> Iterator[None]:
        """Python runs no handler while the main thread waits for a compiled program, but it writes here."""
        reader, writer = socket.socketpair()
        with reader, writer:
            reader.setblocking(False)
            writer.setblocking(False)
            listener, self._signals = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False), reader
            try:
                yield
            finally:
                signal.set_wakeup_fd(listener)
                self._receive()
                self._signals = None
                if listener >= 0 and self._received:  # an event loop's, which must not miss a signal
                    with contextlib.suppress(OSError):
                        os.write(listener, self._received)

    def _receive(self) -> None:
        if self._signals is not None:
            with contextlib.suppress(BlockingIOError):
                self._received += self._signals.recv(2**12)
