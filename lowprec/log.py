"""The logger named `lowprec`, which the whole package writes to."""

import logging

log = logging.getLogger("lowprec")
