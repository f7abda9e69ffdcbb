"""The most that replay reads. It holds the whole log in memory."""

from autoguard.record.format import InputError

MAX_BYTES = 1 << 30  # A million rows of a wide log.
MAX_ROWS = 5_000_000  # A million steps, even with each value on a row of its own.


def check_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"larger than the limit of {MAX_BYTES >> 20:,} MiB; replay a part of it")


def check_rows(rows: int) -> None:
    if rows > MAX_ROWS:
        raise InputError(f"longer than the limit of {MAX_ROWS:,} rows; replay a part of it")
