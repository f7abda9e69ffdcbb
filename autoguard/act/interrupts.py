"""An interrupt waits until the guard's work is whole, and comes out at its end.

That holds for a signal, and for a `KeyboardInterrupt` or the like that gets in by another way.
Each of the program's signal handlers is wrapped once, and stays so until `release`.
"""

import ctypes
import os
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
RECENT = 16  # steps; a run that goes on for longer after a signal did not end because of it
SIGACTION_BYTES = 512  # more than `struct sigaction` takes on any system


class _Thread(threading.local):
    def __init__(self) -> None:
        self.depth = 0  # of the `Held` blocks
        self.blocks = 0  # the outermost ones so far, which is about one a step
        self.told_to_end: tuple[int, dict[str, Any]] = -RECENT, {}  # at which of those, and how
        self.handlers: list[Any] = []  # for each of the signals, when they were last wrapped
        self.waiting: dict[Any, Callable[[], Any]] = {}


_thread = _Thread()


class Held:
    """A `with` block in which interrupts wait. Only a second Ctrl-C gets through."""

    def __enter__(self) -> None:
        hold()

    def __exit__(self, *_: Any) -> None:
        let_in()


def hold() -> None:
    if list(map(upstream.signal_handler, SIGNALS)) != _thread.handlers:
        _wrap_handlers()
    _thread.blocks += not _thread.depth
    _thread.depth += 1


def let_in() -> None:
    _thread.depth = depth = max(_thread.depth - 1, 0)
    if _thread.waiting and not depth:
        _deliver()


def release() -> None:
    """Gives the program its own handlers back. Any later `hold` wraps them again."""
    if threading.current_thread() is threading.main_thread():
        for number in SIGNALS:
            if isinstance(handler := signal.getsignal(number), _Waiting):
                _set_handler(number, handler.own)


def note_order_to_end(**how: Any) -> None:
    """A signal has come, or the program has called `sys.exit`."""
    _thread.told_to_end = _thread.blocks, {**order_to_end(), **how}


def order_to_end() -> dict[str, Any]:
    """What `note_order_to_end` was given lately. A loop may obey SIGTERM only after its epoch."""
    when, how = _thread.told_to_end
    return how if _thread.blocks - when < RECENT or how.get("signal") == "SIGTERM" else {}


def forget_order_to_end() -> None:
    _thread.told_to_end = -RECENT, {}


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


class _Waiting:
    """A handler that calls the program's `own`: at once, or at the end of a `Held` block."""

    def __init__(self, own: Callable[[int, Any], Any]) -> None:
        self.own = own

    def __call__(self, number: int, frame: Any) -> None:
        if (name := signal.Signals(number).name) != "SIGALRM":
            note_order_to_end(signal=name)
        depth = _thread.depth
        again = number == signal.SIGINT and _thread.waiting.pop(number, None) is not None
        if depth and not again:
            _thread.waiting[number] = partial(self.own, number, frame)
            return
        _thread.depth = 0  # if it raises, the block may never reach its end
        self.own(number, frame)
        _thread.depth = depth


def _wrap_handlers() -> None:
    if threading.current_thread() is threading.main_thread():  # handlers run in no other
        for number in SIGNALS:
            handler = signal.getsignal(number)
            if callable(handler) and not isinstance(handler, _Waiting):
                _set_handler(number, _Waiting(handler))
    _thread.handlers = list(map(upstream.signal_handler, SIGNALS))


def _set_handler(number: int, handler: Any) -> None:
    """Changes only Python's handler. `signal.signal` alone would put out `faulthandler`'s too."""
    if os.name != "posix":
        signal.signal(number, handler)
        return
    sigaction, native = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(SIGACTION_BYTES)
    sigaction(number, None, native)
    signal.signal(number, handler)
    sigaction(number, native, None)


def _deliver() -> None:
    if _thread.waiting:
        try:
            _thread.waiting.pop(next(iter(_thread.waiting)))()
        finally:
            _deliver()


def _raise(interrupt: BaseException) -> None:
    raise interrupt
