"""The optimizer. A rule takes a plan and gives one with the same results."""

from collections.abc import Callable

from stream_dm.plan.logical.base import Roots
from stream_dm.plan.rules.fold_constants import fold_constants
from stream_dm.plan.rules.limit_ranks import limit_ranks
from stream_dm.plan.rules.prune_columns import prune_columns
from stream_dm.plan.rules.push_down_filters import push_down_filters
from stream_dm.plan.rules.share_common_nodes import share_common_nodes

RULES: tuple[Callable[[Roots], Roots], ...] = (
    fold_constants,
    prune_columns,
    push_down_filters,
    limit_ranks,
    share_common_nodes,
)
