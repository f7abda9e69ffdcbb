import pytest

from autoguard.record.format import InputError

CLEAN = "step,loss,grad_norm,lr\n990,2.5,1.25,0.001\n1000,2.125,1500.5,1e-05\n"
POINTS = [(990, 2.5, 1.25, 0.001), (1000, 2.125, 1500.5, 1e-05)]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")

SAME = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "tabs and decimal commas": GERMAN.replace(";", "\t"),
    "quoted decimal commas": "".join('"' + r.replace(";", '","') + '"\n' for r in GERMAN.split()),
    "thousands points": GERMAN.replace("1000", "1.000").replace("1500", "1.500"),
    "thousands commas": CLEAN.replace("1000", '"1,000"').replace("1500.5", '"1,500.5"'),
    "spaces": CLEAN.replace(",", " , "),
    "title": "Training loss, run 3\n\n" + CLEAN,
    "padded title": "Loss;;;\n;;;\n" + GERMAN,
    "settings above": "lr,0.001\nloss,cross entropy\n" + CLEAN,
    "header as a comment": "# " + CLEAN + "# done\n",
    "no last newline": CLEAN.rstrip(),
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "utf-8 mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "cp1252": ("Läufe\n" + GERMAN.replace("1500", "1\xa0500")).encode("cp1252"),
    "zeros after a crash": CLEAN + "\0" * 50,
    "header again": CLEAN.replace("1000,2.125", "loss,step,grad_norm,lr\n2.125,1000"),
}


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_a_messy_file_reads_like_the_clean_one(read, content):
    history = read(content)
    assert history.points == POINTS
    assert history.notes == []


@pytest.mark.parametrize("tail", ["1010,2.", '"1010","2.'])
def test_a_last_line_cut_by_a_crash_is_left_out(read, tail):
    history = read(CLEAN + tail)
    assert history.points == POINTS
    assert history.notes == ["Left out line 4, which is cut short."]


def test_a_single_column_under_a_title(read):
    assert [p.loss for p in read("Training loss\nloss\n2.5\n2.0\n").points] == [2.5, 2.0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("step,loss\n", "no values"),
        ("1,2.5\n2,2.4\n", "no header"),
        ("step,loss\n1,2,5\n", "line 2 has 3 cells"),
        ('step,loss\n1,"2.5\n2,2.4\n3,2.3\n', "line 2 is not valid CSV"),
        ("loss,step\n2.5,1\n#DIV/0!,2\n", "line 3, column 'loss': '#DIV/0!' is not a number"),
        (b"PK\x03\x04rest", "workbook"),
        (bytes(range(256)), "not a CSV"),
    ],
)
def test_a_refusal_names_the_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)
