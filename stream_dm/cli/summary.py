"""What a run says when it ends."""

from collections import Counter
from collections.abc import Iterator

from stream_dm.runtime.run import Run


def summary(run: Run, seconds: float) -> str:
    return "\n".join(_lines(run, seconds))


def _lines(run: Run, seconds: float) -> Iterator[str]:
    monitor = run.monitor
    streams = monitor.streams.values()
    rows_in, rows_out = (
        sum(stream.rows for stream in streams),
        sum(sink.rows for sink in monitor.sinks.values()),
    )
    late, dead = sum(stream.late for stream in streams), sum(monitor.dead.values())
    yield (
        f"{'Stopped' if run.interrupted else 'Done'} after {seconds:.1f} s: {rows_in:,} rows in, {rows_out:,} out, "
        f"{late:,} late, {dead:,} dead."
    )
    for name, stream in monitor.streams.items():
        notes = {
            "skipped, as the run it was warmed from had covered them": stream.skipped,
            "placed by idleness or arrival time": stream.decided_by_arrival,
            "waiting for the clock": stream.held,
        }
        yield from (f"  stream {name}: {count:,} rows {what}" for what, count in notes.items() if count)
    for node, counters in monitor.nodes.items():
        if figures := [_figure(name, value) for name, value in counters.statistics.items() if value == value]:
            yield f"  {node.kind} {node.statement}: {', '.join(figures)}"
    for destination in monitor.plan.destinations:
        if destination.url != "-":
            yield f"  {destination.name}: {monitor.sinks[destination.name].rows:,} rows to {destination.url}"
    if dead:
        reasons: Counter[str] = Counter()
        for (_, reason), count in monitor.dead.items():
            reasons[reason] += count
        counts = ", ".join(f"{count:,} {reason}" for reason, count in reasons.items() if count)
        yield f"  dead letters ({counts}): {run.outlets[-1].url}"
    if run.state:
        yield f"  state: {run.state}"


def _figure(name: str, value: float) -> str:
    shown = f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
    if name.endswith("accuracy"):
        shown = f"{value:.2%}"
    return f"{name.replace('_', ' ')} {shown}"
