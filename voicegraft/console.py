"""Messages and progress. All go to standard error, which leaves standard output to results."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import track

T = TypeVar("T")
LOG_LINE_SECONDS = 15


def say(message: str) -> None:
    # One write: `print` sends the newline apart, and another rank's line could land before it.
    sys.stderr.write(f"{message}\n")
    sys.stderr.flush()


def progress(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Shows a bar on a terminal, and a line now and then in a log."""
    if sys.stderr.isatty():
        yield from track(items, description, total=total, console=Console(stderr=True), transient=True)
        return
    last_line = time.monotonic()
    for done, item in enumerate(items, start=1):
        yield item
        if time.monotonic() - last_line > LOG_LINE_SECONDS:
            say(f"{description}: {done}" + (f"/{total}" if total else ""))
            last_line = time.monotonic()
