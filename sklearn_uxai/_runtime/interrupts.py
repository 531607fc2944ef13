"""Propagates `KeyboardInterrupt` out of code that catches it.

scikit-learn's MLPs and skorch catch it in `fit`, and return a partly trained model as if fitted.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class _Interrupted(BaseException):
    """Replaces `KeyboardInterrupt` with an exception type that no model catches."""


@contextmanager
def propagate_interrupts() -> Iterator[None]:
    """Raise `KeyboardInterrupt` on Ctrl-C, even if the code in the block would catch it."""
    previous_handler = signal.getsignal(signal.SIGINT)
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or not callable(previous_handler):
        yield
        return

    def handle_interrupt(signal_number: int, frame: FrameType | None) -> None:
        try:
            previous_handler(signal_number, frame)
        except KeyboardInterrupt:
            raise _Interrupted from None

    signal.signal(signal.SIGINT, handle_interrupt)
    try:
        yield
    except _Interrupted:
        raise KeyboardInterrupt from None
    finally:
        signal.signal(signal.SIGINT, previous_handler)
