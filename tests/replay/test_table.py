import math

import pytest

from autoguard.record.format import InputError
from autoguard.replay.table import parse


@pytest.mark.parametrize(
    ("cell", "marks", "number"),
    [
        ("-Infinity", ".", -math.inf),
        ("inf", ",", math.inf),
        ("\u22120,5", ",", -0.5),
        ("1,5E-05", ",", 1.5e-5),
        ("1.5e-05", ",", 1.5e-5),
        ("1,234", ",", 1.234),
        ("1,234", ".", 1234),
        ("1.234", ",", 1234),
        ("1.234", ".,", 1.234),
        ("1.234.567,5", ",", 1234567.5),
        ("tensor(0.5, device='cuda:0', grad_fn=<MeanBackward0>)", ".", 0.5),
        ("[0.5]", ".", 0.5),
        ("n/a", ".", None),
        (" ", ".", None),
    ],
)
def test_spellings(cell, marks, number):
    assert parse(cell, marks) == number


@pytest.mark.parametrize("cell", [True, [1, 2], "1,2,3", "about 5"])
def test_what_is_no_number(cell):
    with pytest.raises(ValueError):
        parse(cell, ".")


def test_a_comma_before_three_digits_is_settled_by_the_file_or_refused(read):
    assert read("step;loss\n1;2,345\n").points[0].loss == 2.345
    assert read("step\tloss\n1\t2,345\n2\t2,3\n").points[0].loss == 2.345
    assert read("step\tloss\n1\t2,345\n2\t2.3\n").points[0].loss == 2345
    with pytest.raises(InputError, match=r"line 2.*'2,345' may have a decimal or a thousands"):
        read("step\tloss\n1\t2,345\n")
