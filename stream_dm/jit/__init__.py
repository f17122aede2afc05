"""The one compile policy for per-row loops.

Importing this package does not import numba: that happens at a kernel's first call, so planning a query stays
quick. Kernels run without the GIL and without reference counting, so they cannot allocate arrays: the caller
passes every output and scratch buffer. They take no default arguments and do not recurse. With NUMBA_BOUNDSCHECK=1
every index is checked.
"""

from collections.abc import Callable
from functools import cached_property, update_wrapper
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


class _Kernel:
    def __init__(self, function: Callable[..., Any], inline: bool) -> None:
        update_wrapper(self, function)
        self.body = (function, inline)

    @cached_property
    def _compiled(self) -> Any:
        from stream_dm.jit import compiler

        return compiler.entry_point(self.body[0])

    @cached_property
    def _numba_type_(self) -> Any:
        from stream_dm.jit import compiler

        return compiler.callee_type(lambda arguments: self.body)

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
        self.bodies: dict[type, _Kernel] = {}

    def of(self, state_class: type) -> Callable[[F], F]:
        def register(function: F) -> F:
            self.bodies[state_class] = function if isinstance(function, _Kernel) else _Kernel(function, inline=True)
            return cast(F, self.bodies[state_class])

        return register

    @cached_property
    def _numba_type_(self) -> Any:
        from stream_dm.jit import compiler

        return compiler.callee_type(lambda arguments: self.bodies[arguments[0].instance_class].body)

    def __call__(self, state: Any, *arguments: Any) -> Any:
        return self.bodies[type(state)](state, *arguments)
