import json
import math
from pathlib import Path

import numpy as np

from autoguard.record.format import encode, from_strict


def refuse(constant):
    raise AssertionError(f"{constant} is not strict JSON")


def round_trip(fields):
    return from_strict(json.loads(encode("decision", fields), parse_constant=refuse))


def test_non_finite_floats_come_back_at_any_depth():
    record = round_trip({"lr_before": math.inf, "evidence": {"losses": [-math.inf, math.nan]}})
    assert record["lr_before"] == math.inf
    assert record["evidence"]["losses"][0] == -math.inf
    assert math.isnan(record["evidence"]["losses"][1])


def test_text_that_reads_like_a_number_stays_text():
    evidence = {"diagnosis": {"module": "NaN", "tried": ["NaN"]}, "modules": {"module": math.inf}}
    record = round_trip({"message": "Infinity", "evidence": evidence})
    assert (record["message"], record["evidence"]) == ("Infinity", evidence)


def test_values_of_other_types_are_converted():
    evidence = {"a": np.float32("inf"), "b": np.arange(2), "c": Path("x"), 4: (np.bool_(True),)}
    expected = {"a": math.inf, "b": [0, 1], "c": "x", "4": [True]}
    assert round_trip({"evidence": evidence})["evidence"] == expected


def test_a_record_is_one_ascii_line():
    line = encode("decision", {"message": "a\nb\u2028\ud800é"})
    assert line.isascii()
    assert line.splitlines() == [line]
