"""The `swapstore` logger."""

import functools
import logging

logger = logging.getLogger("swapstore")


@functools.cache
def warn_once(message: str) -> None:
    logger.warning(message)


def announce(message: str) -> None:
    """Logs at INFO. A program that has not set up logging gets the line on standard error."""
    if logger.hasHandlers() or logger.level != logging.NOTSET or logging.lastResort is None:
        logger.info(message)
    elif logger.isEnabledFor(logging.WARNING) and logging.root.manager.disable < logging.INFO:
        record = logger.makeRecord(logger.name, logging.INFO, __file__, 0, message, (), None)
        logging.lastResort.handle(record)
