"""Messages and progress bars on standard error, copied to a log file."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tqdm import tqdm

log = logging.getLogger("vlm_culture")
log.setLevel(logging.INFO)
log.propagate = False


class _TqdmHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)


log.addHandler(_TqdmHandler())

_LOG_INTERVAL_SECONDS = 15


@contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    """Copy log messages to the file at ``path`` inside the ``with`` block."""
    path.parent.mkdir(parents=True, exist_ok=True)
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    handler.handleError = lambda record: None  # type: ignore[method-assign]  # the store reports a full disk
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        with suppress(OSError):
            handler.close()


@contextmanager
def track_progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a callback that adds completed items. It updates a progress bar on a terminal, and logs periodically."""
    start_time = last_log_time = time.monotonic()
    completed_count = 0

    def advance(count: int) -> None:
        nonlocal completed_count, last_log_time
        completed_count += count
        bar.update(count)
        now = time.monotonic()
        if now - last_log_time > _LOG_INTERVAL_SECONDS or completed_count == total:
            last_log_time = now
            remaining_time = tqdm.format_interval(
                (now - start_time) / max(completed_count, 1) * (total - completed_count)
            )
            log.info(f"{label}: {completed_count:,} of {total:,}, {remaining_time} left")

    with tqdm(desc=label, total=total, disable=None, leave=False) as bar:
        yield advance
