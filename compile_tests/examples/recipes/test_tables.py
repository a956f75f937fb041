"""Are users' tables read as they were meant, or refused with the place and the cause?"""

import json

import pytest
from transformers import BertConfig

from examples.classification import labels
from examples.classification.labels import classes_in
from examples.common.tables import read_table

ROWS = [('Café, "so"; good\nand more', "1"), ("NA", "007")]
CSV = 'text,label\n"Café, ""so""; good\nand more",1\nNA,007\n'
JSON = '{"text": "Café, \\"so\\"; good\\nand more", "label": 1}\n{"label": "007", "text": "NA"}\n'


def read(tmp_path, content, encoding=None):
    (tmp_path / "data").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(tmp_path / "data", encoding, ["text", "label"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", [CSV, JSON])
def test_as_windows_saves_it(tmp_path, text, encoding):
    table = read(tmp_path, text.replace("\n", "\r\n").encode(encoding), encoding)
    assert list(zip(table["text"], table["label"], strict=True)) == ROWS


@pytest.mark.parametrize("encoding", ["cp1252", "mac-roman", "utf-16", "utf-16-le", "utf-32"])
def test_an_encoding_that_is_not_named_is_never_guessed(tmp_path, encoding):
    for text in (CSV, CSV.replace("é", "e"))[: 1 + encoding.startswith("utf")]:
        with pytest.raises(ValueError, match="name its encoding, such as --encoding"):
            read(tmp_path, text.encode(encoding))
    with pytest.raises(ValueError, match="unknown encoding: ansi2"):
        read(tmp_path, CSV, "ansi2")


@pytest.mark.parametrize(
    "content, rows",
    [
        ('text\tlabel\n"Jaws" is great\tx\n"Hi\ty\n', [('"Jaws" is great', "x"), ('"Hi', "y")]),
        ('label,text\nx,"Hello\nyou, there"\n', [("Hello\nyou, there", "x")]),
        ('label,text\nx,"a\nof\n1,000"\ny,"a\nb"\n', [("a\nof\n1,000", "x"), ("a\nb", "y")]),
        ("text,label\nText,x\nb,label\n", [("Text", "x"), ("b", "label")]),
        ("Exported by,Ann\ntext,label\na,x\n,\nb,y\n", [("a", "x"), ("b", "y")]),
        ('\ufefftext,label\na,x\n\ufeff"label","text"\ny,b\n', [("a", "x"), ("b", "y")]),
        ('\ufeff{"text":"a","label":"x"}\n' * 2, [("a", "x")] * 2),
        ('label, text\nx, a\ny, "b, c"\n', [("a", "x"), ("b, c", "y")]),
        ('label,text\nx, a\ny, "b, c"\n', [(" a", "x"), ("b, c", "y")]),
        ("[Draft] export\rtext,label\ra,x", [("a", "x")]),
        ("{draft}\ntext,label\na,x", [("a", "x")]),
        ('{"text":"cut \\ud83d","label":"x"}', [("cut \ufffd", "x")]),
    ],
)
def test_an_ordinary_table(tmp_path, content, rows):
    table = read(tmp_path, content)
    assert list(zip(table["text"], table["label"], strict=True)) == rows


def test_labels_that_look_alike_are_one_class(tmp_path):
    labels = ["1", "1.0", " 1.00", "10", "10.0", "é a", "e\u0301\xa0a\u200b"]
    table = read(tmp_path, "text,label\n" + "".join(f"a,{x}\n" for x in labels))
    assert classes_in(table, "label") == ["1", "10", "é a"]


def labelled(tmp_path, cells):
    lines = (json.dumps({"text": "a", "label": x}) for x in cells)
    (tmp_path / "data").write_text("\n".join(lines))
    return read_table(tmp_path / "data", None, ["text", "label"], lists=["label"])


@pytest.mark.parametrize(
    "cells, problem, targets",
    [
        ([3, 1, 2.0], "single-label", [2, 0, 1]),
        (["Arts, old", "Science, new"], "single-label", [0, 1]),
        (["Books, art", "Books, travel", "Books"], "single-label", [1, 2, 0]),
        (["a,b", "a,c", "b,c"], "multi-label", [[1, 1, 0], [1, 0, 1], [0, 1, 1]]),
        (["[none]", "some"], "single-label", [0, 1]),
        ([0.5, 4, "-1e-1"], "regression", [0.5, 4, -0.1]),
        (["0,5", "4", "3,25"], "regression", [0.5, 4, 3.25]),
        (["a;b", "b; a", "b", ""], "multi-label", [[1, 1], [1, 1], [0, 1], [0, 0]]),
        (["a, b", "b"], "multi-label", [[1, 1], [0, 1]]),
        (["a, c|b", "b|a, c"], "multi-label", [[1, 1], [1, 1]]),
        ([["it's", "b"], [], ["b"]], "multi-label", [[1, 1], [0, 0], [1, 0]]),
        (["['a' 'b']", '["b"]'], "multi-label", [[1, 1], [0, 1]]),
        ([[0, 7], [7]], "multi-label", [[1, 1], [0, 1]]),
    ],
)
def test_kinds_of_labels(tmp_path, cells, problem, targets):
    table = labelled(tmp_path, cells)
    assert labels.problem_in(table["label"], BertConfig()) == problem
    assert labels.targets(table, "label", problem, classes_in(table, "label", problem)) == targets


@pytest.mark.parametrize(
    "cells, problem, message",
    [
        (["1,2", "2,1", "1"], None, "may be numbers, or lists of classes"),
        ([[0, 1, 0], [1, 1, 0]], None, r"line 1: \[0, 1, 0\] has a yes or a no for each class"),
        ([[True, False], [False, True]], None, "has a yes or a no for each class"),
        (["a", ""], None, "line 2: column 'label' is empty"),
        ([["a"], ["b"]], "single-label", "line 1: column 'label' holds a list"),
        ([1.5, "1,200"], "regression", "line 2: label '1,200' is not a number"),
        ([1.5, 2.5, 3.5, "n/a"], None, "line 4: label 'n/a' is not a number"),
        ([1.5, "inf"], "regression", "line 2: label 'inf' is not a number"),
    ],
)
def test_doubtful_labels_are_refused(tmp_path, cells, problem, message):
    table = labelled(tmp_path, cells)
    with pytest.raises(ValueError, match=message):
        problem = problem or labels.problem_in(table["label"], BertConfig())
        labels.targets(table, "label", problem, classes_in(table, "label", problem))


@pytest.mark.parametrize("d", ",;\t")
def test_as_a_spreadsheet_saves_it(tmp_path, d):
    text = f'sep={d}\nMy "data{d}{d}\n\n{d}Label {d}TEXT{d}\n'
    text += f'0{d}1{d}"Café, ""so""; good\nand more"{d}\n{d}{d}{d}\n\n1{d}007{d}NA\n'
    table = read(tmp_path, text)
    assert list(zip(table["text"], table["label"], strict=True)) == ROWS
    assert table["place"][1].endswith("line 9")


@pytest.mark.parametrize(
    "content, message",
    [
        ("", "data is empty"),
        (b"PK\3\4\0\0", "data holds zero bytes"),
        ("text,label\n", "data has a header but no rows"),
        ("body,label\na,b", "data has no header with the columns text, label. Line 1 is 'body"),
        ("text,label\na,b\nc,d,e\n", r"data, line 3: the header has 2 .* row has 3.*quotes"),
        ("text,label\na,b,c\nd,e,f\n", "data, line 2: .* this row has 3"),
        ("Title\ntext,label\na,b,c\nd,e,f\n", "data, line 3: .* this row has 3"),
        ('text,label\na,b\n"c,d\n', "data, line 3: a quote opens a cell and doesn't end it"),
        ('text\tlabel\n"a ""b"""\tx\n"cut\ty\n', "data, line 3: a quote opens a cell"),
        ('text\tlabel\n"two\nlines"\tx\n"cut\ty\n', "data, line 4: a quote opens a cell"),
        ('label\ttext\nx\t"Best\ny\tdull\nx\tof 27"\n', "line 2: a quote joins .* next 2 "),
        ('text,label\n"a, b",x\n"Best,x\ndull,y\n27",x\n', "line 3: a quote joins .* next 2 "),
        ('label,text\nx,"a\nb"\nx,"Best\ny,dull\nx,27"\n', "line 4: a quote joins .* next 2 "),
        ("text,label,url\na,x,u\nlabel,text,day\ny,b,1\n", "line 3 may be a row, or the header"),
        ('text,"label\na,b"\nc,d', "data has no header .* Line 1 is 'text,\"label'"),
        ('label,text\nx, "Best\ny, dull\nx, of 27"\n', "line 2: a quote joins .* next 2 "),
        ("text,label,source,\na,x,web,\ny,web,\n", "line 3: the header has 4 .* row has 3"),
        ("text,label,\nfine,x\nslow, dull,y\n", "line 3: the header has 2 .* row has 3"),
        ("text,label\na,1\nb,nan\n", "data, line 3: label 'nan' stands for no value"),
        ("text,label\na,b\nc,\n", "data, line 3: column 'label' is empty"),
        ("text,label,source\na,x,web\ny,web\n", "data, line 3: the header has 3 .* row has 2"),
        (b"\xef\xbb\xbftext,label\n\xc3\xa9,x\ny,\xc3", "data can't be read: .* position 21"),
        ("text,label\na,1\nb,#DIV/0!\n", "data, line 3: label '#DIV/0!' stands for no value"),
        ('{"text": "a", "label": 1, "label": 2}', "line 1: there are 2 columns named 'label'"),
        ('{"text": {}, "label": 1}', "data, line 1: 'text' holds an object"),
        ("text,label\na,1.5\nb,1.50\n", "data, line 3: label '1.50' was '1.5' before"),
        ("text,label\na,01\nb,1\n", "data, line 3: label '1' was '01' before"),
        ("text,label,label\na,b,c\n", "data, line 2: there are 2 columns named 'label'"),
        (JSON + '{"text": "a", "label": }', "data, line 3, column 24: Expecting value"),
        (JSON + '{"body": "a", "label": 1}', "data, line 3: column 'text'.*has: body, label"),
        ('{"text": "a", "label": [1, 2]}', "data, line 1: 'label' holds a list"),
        ('[{"text": "a", "label": 1}]', "data, line 1 is a list"),
        ("text,label\na,yes\nb,Yes\n", "data, line 3: label 'Yes' was 'yes' before"),
    ],
)
def test_a_bad_table_names_the_place(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        classes_in(read(tmp_path, content), "label")


def to_predict(tmp_path, content):
    (tmp_path / "data").write_bytes(content.encode())
    return read_table(tmp_path / "data", None, ["text"], ["id"])


@pytest.mark.parametrize(
    "content, texts",
    [
        ("kind,text\nphoto,a\ntext,b\nphoto,c\n", ["a", "b", "c"]),
        ("id;text\n1;a\n2;Text\n3;c\n", ["a", "Text", "c"]),
        ("id,text,\n1,a,\nText,ID\nb,2\n", ["a", "b"]),  # joined files
        ("Export\n\ntext\na\nb\n\n\n", ["a", "b"]),
        ("Export,,\nkind,text,\nx,a,\n\ny,b,\n,,\n", ["a", "b"]),
        ("id,text\n1,a\n,\n3,b\n", ["a", "b"]),
    ],
)
def test_each_row_to_predict_is_kept(tmp_path, content, texts):
    assert list(to_predict(tmp_path, content)["text"]) == texts


@pytest.mark.parametrize(
    "content, message",
    [
        ('text\na\n""\nb\n', "data, line 3: the row is empty"),
        ("text\r\n\r\na\r\n", "data, line 2: the row is empty"),
        ("text,\na,\n ,\nb,\n", "data, line 3: the row is empty"),
        ("text;note\na;x\n;\nb;y\n", "data, line 3: the row is empty"),
        ('text\tnote\n"Jaws" is\tx\n\t\nb\ty\n', "data, line 3: the row is empty"),
        ("id,text\n1,a\n2,\n3,b\n", "data, line 3: column 'text' is empty"),
        ("text\na\ntext\nb\n", "data, line 3 may be a row, or the header"),
        ("id,kind,text\n1,x,a\n2,text,Kind\n", "data, line 3 may be a row, or the header"),
        ("kind\nphoto\ntext\nvoice\n", "data has no header .* Line 1 is 'kind'"),
        ("kind,body\nphoto,a\ntext,b\nphoto,c\n", "data has no header .* Line 1 is 'kind,body'"),
    ],
)
def test_no_row_to_predict_is_dropped(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        to_predict(tmp_path, content)
