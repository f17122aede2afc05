"""Every algorithm, by the name that follows USING."""

from collections.abc import Mapping

from stream_dm.models import classify, cluster, outliers, patterns, river, series
from stream_dm.models.base import Algorithm

ALGORITHMS: Mapping[str, Algorithm] = {
    algorithm.name: algorithm
    for family in (classify, cluster, outliers, series, patterns, river)
    for algorithm in family.ALGORITHMS
}
