"""TensorBoard event files.

Only TensorBoard's message classes are used. Its own loader checks every record's checksum in
pure Python, which takes minutes on a long run.
"""

import struct
from collections.abc import Iterable, Iterator
from typing import Any

from autoguard.record.format import InputError
from autoguard.replay.formats.limits import check_rows
from autoguard.replay.table import Column, Table, Wanted
from autoguard.replay.wording import quote

# A record is its length, a checksum, the event, and another checksum.
_HEAD = struct.Struct("<Q4x")
_TAIL_BYTES = 4
_VERSION_BYTES = 64  # The first event names the format, within this many bytes.
_PACKED_FLOATS = {1: struct.Struct("<f"), 2: struct.Struct("<d")}  # By TensorFlow's dtype number.


def recognises(data: bytes) -> bool:
    return b"brain.Event:" in data[:_VERSION_BYTES]


def read(files: Iterable[tuple[str, bytes]], wanted: Wanted) -> Table:
    """Read the files of one run, given oldest first as pairs of name and content."""
    steps: Column = {}
    table = Table(unit="row", names=["step"], columns={"step": steps})
    columns: dict[str, Column | None] = {"step": None}
    row = 0
    for name, data in files:
        for event in _events(name, data, table.notes):
            step = event.step
            # A slice, since protobuf's own iterator ends with an exception and is far slower.
            for value in event.summary.value[:]:
                tag = value.tag
                if tag not in columns:
                    if _scalar(value) is None:
                        continue
                    columns[tag] = table.add_column(tag, wanted)
                column = columns[tag]
                if column is None or (number := _scalar(value)) is None:
                    continue
                # Each scalar is an event of its own; those of one step make one row.
                if row in column or steps.get(row) != step:
                    row += 1
                    check_rows(row)
                    steps[row] = step
                column[row] = number
    return table


def _events(name: str, data: bytes, notes: list[str]) -> Iterator[Any]:
    parse, damaged = _parser()
    offset = 0
    while offset + _HEAD.size <= len(data):
        start = offset + _HEAD.size
        end = start + _HEAD.unpack_from(data, offset)[0]
        if end + _TAIL_BYTES > len(data):
            break
        try:
            yield parse(data[start:end])
        except damaged:
            break
        offset = end + _TAIL_BYTES
    if offset < len(data):
        notes.append(f"Read {quote(name)} up to byte {offset:,}, where it is cut short or damaged.")


def _parser() -> tuple[Any, type[Exception]]:
    try:
        from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
        from tensorboard.compat.proto.event_pb2 import Event
    except ImportError as error:
        raise InputError(
            "reading event files needs the 'tensorboard' extra: pip install tensorboard"
        ) from error
    return Event.FromString, DecodeError


def _scalar(value: Any) -> float | None:
    if value.HasField("simple_value"):
        return value.simple_value
    # TensorFlow 2, and PyTorch with `new_style=True`, write a tensor of one element.
    tensor = value.tensor
    numbers = tensor.float_val or tensor.double_val
    if len(numbers) == 1:
        return numbers[0]
    packed = _PACKED_FLOATS.get(tensor.dtype)
    if packed and len(tensor.tensor_content) == packed.size:
        return packed.unpack(tensor.tensor_content)[0]
    return None
