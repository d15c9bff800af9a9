"""The signals that ask a run to save and stop."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


@contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """Processes that are started inside the block stay deaf to them. This one hears them afterwards."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def ignore_stop_signals() -> None:
    """Python drops its handlers early in its exit, and a repeated signal would then turn a clean stop into a kill."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
