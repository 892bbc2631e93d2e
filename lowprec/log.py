"""The logger named `lowprec`, which the whole package writes to."""

import logging

from lowprec.printing import printable


def _escape(record: logging.LogRecord) -> bool:
    """Messages hold names from models and files, which must not act on a terminal or forge a line."""
    record.msg = printable(record.getMessage())
    record.args = ()
    return True


log = logging.getLogger("lowprec")
log.addFilter(_escape)
