"""A quick start."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """Importing torch makes a million lasting objects, which the collector would visit again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
