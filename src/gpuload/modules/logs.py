"""Other libraries' log messages that are not true of what gpuload does."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def unlogged(logger_name: str, words: str) -> Iterator[None]:
    """Drop a logger's messages that contain these words, in this thread only."""
    logger = logging.getLogger(logger_name)
    thread = threading.get_ident()

    def is_kept(record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread or words not in record.getMessage()

    logger.addFilter(is_kept)
    try:
        yield
    finally:
        logger.removeFilter(is_kept)
