"""What a file's name says."""

import os
from pathlib import PurePath

from stream_dm.errors import UsageError

_FORMATS = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".parquet": "parquet",
}


def local_path(url: str) -> str:
    return os.path.expanduser(url[len("file://") :] if url.lower().startswith("file://") else url)


def is_gzip(path: str | PurePath) -> bool:
    return str(path).lower().endswith(".gz")


def format_of(path: str, chosen: str | None) -> str:
    named = _FORMATS.get(PurePath(path.lower().removesuffix(".gz")).suffix)
    format = named if (chosen, named) == ("csv", "tsv") else chosen or named
    if format is None:
        raise UsageError(
            f"The name {path!r} does not tell its format. End it in {', '.join(_FORMATS)}, "
            "or set the option format to 'json', 'csv', 'tsv', 'text' or 'parquet'."
        )
    if format == "parquet" and is_gzip(path):
        raise UsageError(f"{path}: Parquet files compress themselves and cannot end in .gz.")
    return format
