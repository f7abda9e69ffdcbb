"""Turns the lines of a log into checked records, and tells a cut line from a damaged one."""

import codecs
import json
from pathlib import Path
from typing import Any, NoReturn

from autoguard.record.format import RESUMING_KINDS, VERSION, LogError, encode, from_strict

Record = dict[str, Any]

_TEXT = ("text", (str,))
_WHOLE = ("a whole number", (int,))
_NUMBER = ("a number", (int, float))
_OBJECT = ("an object", (dict,))
_FLAG = ("true or false", (bool,))

_OWNER = {"run_id": _TEXT, "segment": _WHOLE, "step": _WHOLE, "time": _NUMBER}
_FIELDS: dict[str, dict[str, tuple[str, tuple[type, ...]]]] = {
    "start": {**_OWNER, "mode": _TEXT, "config": _OBJECT},
    "decision": {
        **_OWNER,
        **dict.fromkeys(("action", "reason", "message"), _TEXT),
        **dict.fromkeys(("batch", "epoch", "rank"), _WHOLE),
        **dict.fromkeys(("lr_before", "lr_after", "clip_before", "clip_after"), _NUMBER),
        "evidence": _OBJECT,
        "applied": _FLAG,
    },
    "metrics": {
        **_OWNER,
        **dict.fromkeys(("loss", "grad_norm", "risk", "lr", "clip_norm"), _NUMBER),
    },
    "summary": {
        **_OWNER,
        **dict.fromkeys(("outcome", "message"), _TEXT),
        **dict.fromkeys(("steps", "applied", "skipped", "discarded"), _WHOLE),
        "actions": _OBJECT,
    },
}
_REQUIRED = {"decision": ("step", "action", "reason", "message"), "metrics": ("step",)}

_RESUMING_PREFIXES = [encode(kind, {}).removesuffix("}") for kind in RESUMING_KINDS]
_FOREIGN_FILES = {
    b"\x1f\x8b": "it is compressed; unpack it first",
    b"PK\x03\x04": "it is a zip archive or a checkpoint",
    codecs.BOM_UTF16_LE: "it is UTF-16 text; save it as UTF-8",
    codecs.BOM_UTF16_BE: "it is UTF-16 text; save it as UTF-8",
}


class LineParser:
    """Give it each line of one file in order, then call `finish`. Both raise `LogError`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._line = 0
        self._records = 0
        # A broken line that only a resuming record can excuse.
        self._suspect: int | None = None
        self._suspect_looks_cut = False

    def parse(self, line: bytes) -> Record | None:
        """Return the line's record, or None for a blank or cut line."""
        self._line += 1
        if self._line == 1:
            self._refuse_foreign_file(line)
        # After a power cut, some file systems fill the lost end of a file with zeros.
        line = line.removeprefix(codecs.BOM_UTF8).lstrip(b"\0")
        if not line.strip():
            return None
        try:
            record = json.loads(line.decode())
            if b'NaN"' in line or b'Infinity"' in line:
                record = from_strict(record)
        except (ValueError, RecursionError):
            self._note_broken(line)
            return None
        self._check(record)
        if self._suspect is not None and record["kind"] not in RESUMING_KINDS:
            self._fail_broken(self._suspect)
        self._suspect = None
        self._records += 1
        return record

    def finish(self) -> None:
        """Raise if the file ended in damage or held nothing."""
        if self._suspect is not None and not self._suspect_looks_cut:
            self._fail_broken(self._suspect)
        if not self._records:
            raise LogError(f"{self._path}: the log is empty: it holds no complete record")

    def _note_broken(self, line: bytes) -> None:
        text = line.decode(errors="replace").strip().rstrip("\0")
        # A run can be killed again while it writes the record that excuses the first cut.
        resuming = any(_begins_like(text, prefix) for prefix in _RESUMING_PREFIXES)
        if self._suspect is not None and not resuming:
            self._fail_broken(self._suspect)
        if not text.startswith("{"):
            self._fail_broken(self._line)
        self._suspect = self._line if line.endswith(b"\n") else None
        # An editor, or a writer that got no further, may have put a line break after the cut.
        self._suspect_looks_cut = _begins_like(text, '{"version":') and not text.endswith("}")

    def _check(self, record: Any) -> None:
        if not isinstance(record, dict) or not {"version", "kind"} <= record.keys():
            self._fail('not an autoguard record: it has no "version" and "kind"')
        version, kind = record["version"], record["kind"]
        if type(version) is not int or version < 1 or not isinstance(kind, str):
            self._fail('not an autoguard record: its "version" or "kind" is invalid')
        if version > VERSION:
            self._fail(
                f"the log has format version {version}, and this release reads up to "
                f"{VERSION}; upgrade torch-autoguard to read it"
            )
        for name in _REQUIRED.get(kind, ()):
            if record.get(name) is None:
                self._fail(f'the log is damaged: this {kind} record has no "{name}"')
        for name, (expected, types) in _FIELDS.get(kind, {}).items():
            value = record.get(name)
            if value is not None and type(value) not in types:
                self._fail(f'the log is damaged: "{name}" should be {expected}, not {value!r:.40}')

    def _refuse_foreign_file(self, line: bytes) -> None:
        for magic, explanation in _FOREIGN_FILES.items():
            if line.startswith(magic):
                raise LogError(f"{self._path}: cannot be read as a log: {explanation}")

    def _fail_broken(self, line: int) -> NoReturn:
        if self._records:
            problem = "the log is damaged: this line is not valid JSON; delete it to read the rest"
        else:
            problem = "not a line of JSON: the file is damaged, or is not an autoguard log"
        raise LogError(f"{self._path}, line {line}: {problem}")

    def _fail(self, problem: str) -> NoReturn:
        raise LogError(f"{self._path}, line {self._line}: {problem}")


def _begins_like(text: str, prefix: str) -> bool:
    return text.startswith(prefix) or prefix.startswith(text)
