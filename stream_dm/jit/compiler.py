"""Hands kernels to numba."""

import logging
import threading
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numba
from numba.core import registry, types, typing
from numba.extending import lower_builtin

from stream_dm.jit.cache import KernelCache

log = logging.getLogger("stream_dm")

# Reference counting on a tuple of arrays costs over 100 ns a call, so it is off.
_OPTIONS = {"nogil": True, "_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_creating = threading.Lock()


def compile_lazily(function: Callable[..., Any], inline: bool) -> Any:
    if numba.config.DISABLE_JIT:
        return function
    with _creating:
        if inline:
            return numba.njit(function, forceinline=True, **_OPTIONS)
        dispatcher = numba.njit(function, **_OPTIONS)
        dispatcher._cache = KernelCache(function, on_miss=_announce)
        return dispatcher


@cache
def _announce() -> None:
    log.info("Compiling the kernels that this plan uses. This happens once; later runs start at once.")


def dispatch_on_class(name: str, bodies: Mapping[type, Any]) -> Any:
    """The numba type of a function that calls the body registered for its first argument's class."""

    def key() -> None: ...

    def body_for(state: Any) -> Any:
        return bodies[state.instance_class]._numba_type_

    class Template(typing.templates.AbstractTemplate):  # type: ignore[misc]
        def generic(self, arguments: Any, keywords: Any) -> Any:
            plain = tuple(types.unliteral(argument) for argument in arguments)
            return body_for(plain[0]).get_call_type(self.context, plain, keywords)

    @lower_builtin(key, types.VarArg(types.Any))  # type: ignore[untyped-decorator]
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = body_for(signature.args[0]).dispatcher.get_compile_result(signature)
        context.add_linking_libs([result.library])
        return context.call_internal(builder, result.fndesc, signature, arguments)

    key.__name__ = name
    Template.key = staticmethod(key)
    registry.cpu_target.target_context.refresh()
    return types.Function(Template)
