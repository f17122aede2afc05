"""Keeps the libraries from spending time and memory on what an engine does not need."""

import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.abc import MetaPathFinder

_LIBRARY_SETTINGS = {
    # Nothing here multiplies large matrices, and idle BLAS threads cost start-up time.
    "OPENBLAS_NUM_THREADS": "1",
    # Arrow's own allocator holds 50 MB more beside the one that numpy uses, and is no quicker here.
    "ARROW_DEFAULT_MEMORY_POOL": "system",
}


def tune_process() -> None:
    """For a process of our own. The settings count only before numpy and Arrow are imported."""
    for name, value in _LIBRARY_SETTINGS.items():
        os.environ.setdefault(name, value)
    # The libraries make many objects that live for good, and rows make none. Collecting at the usual pace,
    # and once more at exit, slows every short run.
    gc.set_threshold(50_000, 20, 20)


@contextmanager
def seeming_absent(module: str) -> Iterator[None]:
    """Within, this thread cannot import the module, unless it is loaded already."""
    thread = threading.current_thread()

    class Refusal(MetaPathFinder):
        def find_spec(self, name: str, *_: object) -> None:
            if name == module and threading.current_thread() is thread:
                raise ModuleNotFoundError(name)

    sys.meta_path = [refusal := Refusal(), *sys.meta_path]
    try:
        yield
    finally:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not refusal]


def do_without_pandas() -> None:
    """For a process that is given no frames. pyarrow looks for pandas once, which costs 0.3 s and 40 MB."""
    import pyarrow as pa

    with seeming_absent("pandas"):
        pa.array([])
