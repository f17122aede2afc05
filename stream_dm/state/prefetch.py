"""`prefetch(array, index)` has a kernel start loading an item that it will soon use, without waiting for it.

The array is contiguous and the index counts items from its start. No index is an error.
"""

from functools import cached_property
from typing import Any

from stream_dm.columns import Array


class _Prefetch:
    def __call__(self, array: Array, index: Any) -> None:
        """Outside compiled code it does nothing."""

    @cached_property
    def _numba_type_(self) -> Any:
        from llvmlite import ir
        from numba.core import cgutils, extending, registry, types

        def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
            address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
            kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
            read, every_level, of_data = (cgutils.int32_t(flag) for flag in (0, 3, 1))
            hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
            builder.call(hint, [address, read, every_level, of_data])

        def typed(typing_context: Any, array: Any, index: Any) -> Any:
            return types.void(array, types.int64), lower

        self._intrinsic = extending.intrinsic(typed)
        registry.cpu_target.typing_context.refresh()
        return registry.cpu_target.typing_context.resolve_value_type(self._intrinsic)


prefetch = _Prefetch()
