"""An interrupt waits until the guard's work is whole, and comes out at its end.

That holds for a signal, and for a `KeyboardInterrupt` or the like that gets in by another way.
"""

import signal
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from autoguard import upstream

# Those that people, schedulers and timers send, and whose handlers save or raise.
SIGNALS = [
    int(getattr(signal, name))
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGALRM")
    if hasattr(signal, name)
]
ATTEMPTS = 3  # at one copy: Ctrl-C is often pressed again and again


class _Thread(threading.local):
    def __init__(self) -> None:
        self.holding = False
        self.handlers: dict[int, Any] = {}  # the program's own
        self.waiting: dict[Any, Callable[[], Any]] = {}


_thread = _Thread()


class Held:
    """A `with` block in which interrupts wait. Only a second Ctrl-C gets through."""

    def __enter__(self) -> None:
        self._nested = _thread.holding
        # Handlers run in no other thread.
        if not self._nested and threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                handler = upstream.signal_handler(number)
                if callable(handler) and handler is not _receive:
                    _thread.handlers[number] = handler
                    upstream.set_signal_handler(number, _receive)
        _thread.holding = True

    def __exit__(self, *_: Any) -> None:
        if self._nested:
            return
        _thread.holding = False
        for number, handler in _thread.handlers.items():
            if upstream.signal_handler(number) is _receive:
                upstream.set_signal_handler(number, handler)
        _deliver()


def postpone(interrupt: BaseException) -> None:
    """Inside `Held`: raises it again at the end."""
    _thread.waiting[BaseException] = partial(_raise, interrupt)


def see_through(copy: Callable[[], None], collective: bool) -> None:
    """Makes a copy again if an interrupt breaks into it. One rank cannot repeat collectives."""
    with Held():
        for _ in range(0 if collective else ATTEMPTS - 1):
            try:
                return copy()
            except Exception:
                raise
            except BaseException as interrupt:
                postpone(interrupt)
        copy()


def _receive(number: int, frame: Any) -> None:
    handler, holding = partial(_thread.handlers[number], number, frame), _thread.holding
    again = number == signal.SIGINT and _thread.waiting.pop(number, None) is not None
    if holding and not again:
        _thread.waiting[number] = handler
        return
    _thread.holding = False  # if it raises, the block may never reach its end
    handler()
    _thread.holding = holding


def _deliver() -> None:
    if _thread.waiting:
        try:
            _thread.waiting.pop(next(iter(_thread.waiting)))()
        finally:
            _deliver()


def _raise(interrupt: BaseException) -> None:
    raise interrupt
