import pytest

from stream_dm.connector import MAX_MESSAGE_BYTES
from stream_dm.errors import StreamDmError
from stream_dm.plan.physical import Overrides
from tests.kafka.support import written_ids
from tests.running import read_lines, run, write_lines


def test_a_stopped_run_goes_on_with_the_large_rows_in_a_file(broker, in_tmp):
    topic = broker.create_topic(config={"max.message.bytes": 5000})
    sizes = {20: 6000, 21: MAX_MESSAGE_BYTES + 1}
    write_lines("in.jsonl", [{"id": id, "size": sizes.get(id, 1)} for id in range(50)])
    sql = f"""
        CREATE STREAM s (id BIGINT, size BIGINT) FROM 'in.jsonl';
        CREATE SINK out INTO '{broker.url(topic)}' AS SELECT id, repeat('x', size) AS text FROM s;"""
    with pytest.raises(StreamDmError, match=r"--with out\.oversized\.file="):
        run(sql, state="state", step_rows=8)
    run(sql, state="state", overrides=Overrides(options={"out": {"oversized.file": "large.jsonl"}}))
    assert written_ids(broker, topic) == [id for id in range(50) if id not in sizes]
    assert {row["id"]: len(row["text"]) for row in read_lines("large.jsonl")} == sizes
