"""The one compile policy for per-row loops.

Importing this package does not import numba: that happens at a kernel's first call, so planning a query stays
quick. Kernels run without the GIL and without reference counting, so they cannot allocate arrays: the caller
passes every output and scratch buffer. With NUMBA_DISABLE_JIT=1 they run as plain Python, and with
NUMBA_BOUNDSCHECK=1 every index is checked.
"""

from collections.abc import Callable
from functools import cached_property, update_wrapper
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


class _Kernel:
    def __init__(self, function: Callable[..., Any], inline: bool) -> None:
        update_wrapper(self, function)
        self._function = function
        self._inline = inline

    @cached_property
    def _compiled(self) -> Any:
        from stream_dm.jit import compiler

        return compiler.compile_lazily(self._function, self._inline)

    @property
    def _numba_type_(self) -> Any:
        return self._compiled._numba_type_

    def __call__(self, *arguments: Any) -> Any:
        return self._compiled(*arguments)


def kernel(function: F) -> F:
    """Compiles a loop that Python or another kernel calls, and keeps the machine code on disk."""
    return cast(F, _Kernel(function, inline=False))


def inline(function: F) -> F:
    """Compiles a small per-row helper into the kernels that call it."""
    return cast(F, _Kernel(function, inline=True))


class Method:
    """A function for kernels whose body is chosen by the NamedTuple class of its first argument.

    This is how one loop serves many algorithms: a function passed as an argument would miss the disk cache.
    Register a body in the module that defines the class, since the cache watches that module for edits.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.bodies: dict[type, Callable[..., Any]] = {}

    def of(self, state_class: type) -> Callable[[F], F]:
        def register(function: F) -> F:
            self.bodies[state_class] = compiled = inline(function)
            return compiled

        return register

    @cached_property
    def _numba_type_(self) -> Any:
        from stream_dm.jit import compiler

        return compiler.dispatch_on_class(self.name, self.bodies)

    def __call__(self, state: Any, *arguments: Any) -> Any:
        return self.bodies[type(state)](state, *arguments)
