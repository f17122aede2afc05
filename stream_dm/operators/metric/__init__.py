"""CREATE METRIC: a query's rows as Prometheus series."""

from stream_dm.operators.metric.operator import Metric
from stream_dm.operators.metric.options import MetricOptions

__all__ = ["Metric", "MetricOptions"]
