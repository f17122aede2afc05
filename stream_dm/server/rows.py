"""Rows as they leave the API."""

from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc

from stream_dm.formats.encoder import encode
from stream_dm.sql.secrets import MASK, masked


def json_rows(rows: pa.RecordBatch, secrets: Collection[str]) -> bytes:
    """An array of objects, spelled as a sink would, with secrets masked in their text."""
    if not rows.num_rows:
        return b"[]"
    objects = encode(without_secrets(rows, secrets), "json")
    return b"[%b]" % pc.binary_join(pa.ListArray.from_arrays([0, len(objects)], objects), b",")[0].as_py()


def without_secrets(rows: pa.RecordBatch, secrets: Collection[str]) -> pa.RecordBatch:
    hidden = sorted((secret for secret in secrets if masked(secret, [secret]) != secret), key=len, reverse=True)
    if not hidden:
        return rows
    return pa.RecordBatch.from_arrays([_masked(column, hidden) for column in rows.columns], rows.schema.names)


def _masked(column: pa.Array, secrets: list[str]) -> pa.Array:
    kind, types = column.type, pa.types
    if types.is_string(kind) or types.is_binary(kind):
        for secret in secrets:
            column = pc.replace_substring(column, secret.encode(errors="surrogateescape"), MASK)
    elif types.is_struct(kind):
        members = [_masked(member, secrets) for member in column.flatten()]
        return pa.StructArray.from_arrays(members, kind.names, mask=column.is_null())
    elif types.is_map(kind):
        return _masked(column.cast(pa.list_(pa.struct({"key": kind.key_type, "value": kind.item_type}))), secrets)
    elif types.is_list(kind):
        offsets = pa.array(column.offsets.to_numpy())
        return pa.ListArray.from_arrays(offsets, _masked(column.values, secrets), mask=column.is_null())
    return column
