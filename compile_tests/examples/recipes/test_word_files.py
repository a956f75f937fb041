"""Are files with a word on each line read as they were meant, or refused with the place?"""

import pytest

from examples.coreference import conll
from examples.tagging import files as tagged


@pytest.mark.parametrize(
    "content",
    [
        "-DOCSTART- -X- O\n\nAnn N B-PER\nLee N I-PER\n\nBo N B-PER\n-DOCSTART- -X- O\n\n# S O\n",
        "Ann I-PER\nLee I-PER\n\nBo I-PER\n\n-DOCSTART- O\n\n# O\n\n-DOCSTART- O\n",
        "# id = 1\r\nAnn\tB-PER\r\nLee\tL-PER\t\r\n \r\nBo\tU-PER\r\n-DOCSTART-\r\n#\tO",
    ],
)
def test_tagged_words(tmp_path, content):
    (tmp_path / "data").write_bytes(content.encode())
    first, second = tagged.read(tmp_path / "data", None, 1, 0)
    assert (first.words, second.words) == (["Ann", "Lee", "Bo"], ["#"])
    assert list(first.entities(first.tags)) == [(0, 2, "PER"), (2, 3, "PER")]


def test_conll_u_has_each_word_once(tmp_path):
    rows = ["1-2 del _ _", "1 de de ADP", "2 el el DET", "2.1 es ser AUX", "3 mar mar NOUN"]
    lines = ["# newdoc", *(x.replace(" ", "\t") + "\t_" * 6 for x in rows)]
    (tmp_path / "data").write_text("\n".join(lines))
    (found,) = tagged.read(tmp_path / "data", None, 2, 4)
    assert (found.words, found.tags) == (["de", "el", "mar"], ["ADP", "DET", "NOUN"])


def test_without_borders_a_blank_line_ends_a_document(tmp_path):
    (tmp_path / "data").write_text("1\tNew York\tN\t_\n2\tsleeps\tV\t_\n\n1\tNo\tX\t_\n")
    found = tagged.read(tmp_path / "data", None, 2, 3)
    assert [(x.words, x.tags) for x in found] == [
        (["New York", "sleeps"], ["N", "V"]),
        (["No"], ["X"]),
    ]


@pytest.mark.parametrize(
    "content, message",
    [
        ("a O\nNew York B-LOC\nb O", "data, line 2 has 3 columns, and most lines have 2"),
        ("a O\n#New York B-LOC\nb O", "data, line 2 has 3 columns"),
        ("a O\n#tag\nb O", "data, line 2 has 1 columns"),
        ("a\nb", "data has 1 columns"),
        ("This is plain prose.", "data has 1 lines with a word"),
        ("1 a O\n2 b O", "every word is a number.*--word-column"),
        ("a B-X\nb 0", "data, line 2: '0' is among tags of entities"),
    ],
)
def test_bad_tagged_words_name_the_place(tmp_path, content, message):
    (tmp_path / "data").write_text(content)
    with pytest.raises(ValueError, match=message):
        tagged.read(tmp_path / "data", None, 1, 0)


CONLL = """#begin document (a); part 000
a 0 0 His    PRP$ (0)|(1
a 0 1 #1     NN   (1
a 0 2 fan    NN   1)|1)

a 0 0 He     PRP  (0)
a 0 1 left   VBD  -
#end document
#begin document (b); part 000
#\t(0)
#end document
"""


def test_conll_is_read_and_written_back(tmp_path):
    (tmp_path / "data").write_bytes(CONLL.replace("\n", "\r\n").encode("utf-16"))
    first, second = conll.read(tmp_path / "data", "utf-16")
    assert (first.words, second.words) == (["His", "#1", "fan", "He", "left"], ["#"])
    assert first.entities == {(0, 0): 0, (0, 2): 1, (1, 2): 1, (3, 3): 0}
    assert "".join(conll.written(x, x.entities) for x in (first, second)) == CONLL


SISTER = ["Then", "her", "sister", "left"]


@pytest.mark.parametrize(
    "layout, marks",
    [
        ("story\t0\t{}\t{}\t_\t_\t{}", ["", "(1|(2)", "1)", ""]),  # LitBank
        ("story\t0\t{}\t{}\t_\t_\t{}  ", ["", "(1|(2)", "1)", ""]),
        ("{}\t{}\t{}", ["_", "(1(2)", "1)", "_"]),  # OntoGUM
        ("{}\t{}\t{}", ["_", "(person-1(person-2)", "person-1)", "_"]),  # GUM
        ("story\t0\t{}\t{}\t{}\t", ["-", "(1|(2)", "1)", "-"]),
    ],
)
def test_published_conll_layouts_in_a_folder(tmp_path, layout, marks):
    for name in ("a.conll", "b.v4_gold_conll"):
        (tmp_path / name).write_text("\n".join(map(layout.format, range(4), SISTER, marks)))
    expected = (SISTER, {(1, 1): 2, (1, 2): 1})
    assert [(x.words, x.entities) for x in conll.read(tmp_path)] == [expected] * 2
    first = conll.read(tmp_path)[0]
    (tmp_path / "a.conll").write_text(conll.written(first, {(0, 0): 12, (2, 3): 12}))
    assert conll.read(tmp_path)[0].entities == {(0, 0): 12, (2, 3): 12}


@pytest.mark.parametrize("layout", ["{1}", "{} {}", "{1}\t-", "a 0 {} {}", "a\t0\t{}\t{}\t_\t"])
def test_conll_without_mentions(tmp_path, layout):
    (tmp_path / "data").write_text("\n".join(map(layout.format, range(4), SISTER)))
    assert conll.read(tmp_path / "data", labelled=False)[0].words == SISTER


def test_conll_with_spaces_in_its_cells_and_borders(tmp_path):
    lines = ["# begin document", "my doc\t0\t0\tNew York\t(1)", "my doc\t0\t1\tsleeps\t-"]
    (tmp_path / "data").write_text("\n".join([*lines, "# end document", "", "It (1)"]))
    assert [x.words for x in conll.read(tmp_path / "data")] == [["New York", "sleeps"], ["It"]]


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("1)|1)", "1)", r"line 2: mention \(1 is never closed"),
        ("VBD  -", "VBD  2)", r"line 7: 2\) closes a mention that was never opened"),
        ("VBD  -", "VBD  2", "line 7: the last column is '2'"),
        ("VBD  -", "VBD  O", "line 7: the last column is 'O'"),
        ("VBD  -", "VBD", "line 7 has 5 columns, and the line above has 6"),
        ("1 left", "1 got away", "line 7 has 7 columns, and the line above has 6"),
        ("\na 0 ", "\na 1 0 ", "line 3: the word number is 0 again"),
        ("a 0 0 His", "1 His his _", "line 2: columns 2 and 3 are 'His' and 'his', not two"),
        ("a 0 1 left", "left", "line 7 has 3 columns"),
    ],
)
def test_bad_conll_names_the_line(tmp_path, old, new, message):
    (tmp_path / "data").write_text(CONLL.replace(old, new))
    with pytest.raises(ValueError, match=message):
        conll.read(tmp_path / "data")
