"""Keeps libraries from importing large packages only because they are installed."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.abc import MetaPathFinder


@contextmanager
def seeming_absent(module: str) -> Iterator[None]:
    """Within, this thread cannot import the module, unless it is loaded already."""
    thread = threading.current_thread()

    class Refusal(MetaPathFinder):
        def find_spec(self, name: str, *_: object) -> None:  # type: ignore[override]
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
