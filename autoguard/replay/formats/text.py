"""Undo the differences in how editors and systems save text."""

import codecs
from contextlib import suppress

from autoguard.record.format import InputError

_SAMPLE_BYTES = 1024
# UTF-32 comes first, since its little-endian mark begins like that of UTF-16.
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)
_ARCHIVES = (b"PK\x03\x04", b"\x1f\x8b")  # Zip (so also Excel workbooks) and gzip.


def to_utf8(data: bytes) -> bytes:
    """Return the text as UTF-8, with no byte-order mark and with plain newlines."""
    if data.startswith(_ARCHIVES):
        raise InputError("this is an archive or a workbook; unpack it, or save it as CSV")
    if encoding := _other_encoding(data):
        data = data.decode(encoding, errors="replace").encode()
    if b"\0" in data[:_SAMPLE_BYTES].rstrip(b"\0"):
        raise InputError("not a CSV, TSV, JSON, JSON Lines or TensorBoard event file")
    # A crash can leave a tail of zeros, and joined files have a mark each.
    data = data.rstrip(b"\0\x1a").replace(codecs.BOM_UTF8, b"")
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _other_encoding(data: bytes) -> str | None:
    for marks, encoding in _MARKS:
        if data.startswith(marks):
            return encoding
    even, odd = data[0:_SAMPLE_BYTES:2], data[1:_SAMPLE_BYTES:2]
    for high, low, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if high.count(0) > len(high) / 2 and 0 not in low:
            return encoding
    if data.isascii():
        return None
    with suppress(UnicodeDecodeError):
        # The incremental decoder accepts a file that ends in the middle of a character.
        codecs.getincrementaldecoder("utf-8")().decode(data)
        return None
    return "cp1252"
