"""Keeping a long run of small operations away from torch's thread pool."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def one_thread() -> Iterator[None]:
    """Each operation waits for all the pool's threads. On a busy host, thousands of those take minutes."""
    count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(count)
