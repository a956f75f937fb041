"""Are users' files read as they were meant, or refused with the place and the cause?"""

import json

import pytest
from transformers import BertConfig

from examples.classification import labels
from examples.classification.labels import classes_in
from examples.common.tables import read_table
from examples.common.text import read_text
from examples.coreference import conll
from examples.question_answering import files as questions
from examples.tagging import files as tagged

ROWS = [('Café, "so"; good\nand more', "1"), ("NA", "007")]
CSV = 'text,label\n"Café, ""so""; good\nand more",1\nNA,007\n'
JSON = '{"text": "Café, \\"so\\"; good\\nand more", "label": 1}\n{"label": "007", "text": "NA"}\n'


def read(tmp_path, content):
    (tmp_path / "data").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(tmp_path / "data", None, ["text", "label"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", [CSV, JSON])
def test_as_windows_saves_it(tmp_path, text, encoding):
    table = read(tmp_path, text.replace("\n", "\r\n").encode(encoding))
    assert list(zip(table["text"], table["label"], strict=True)) == ROWS


SENTENCES = {
    "cp1251 koi8-r cp866 iso8859-5 mac-cyrillic": "Мне не понравился этот сюжет",
    "koi8-u": "Мені не сподобався цей сюжет",
    "gbk gb18030": "这部电影很好看",
    "big5": "這部電影很好看",
    "cp932 euc-jp": "俳優の演技が素晴らしく、音楽も良かった",
    "cp949": "정말 좋은 영화입니다",
    "cp1252": "Je n\u2019ai pas aimé l\u2019histoire",
    "cp1250 iso8859-2": "Nie podobała mi się ta opowieść",
    "utf-8 utf-16-le utf-16-be utf-32": "Good 🙂",
    "ascii": "Not an escape: ~{<:Ky~} +AGE-",
}


@pytest.mark.parametrize(
    "encoding, text", [(name, x) for names, x in SENTENCES.items() for name in names.split()]
)
def test_one_row_in_each_encoding(tmp_path, capsys, encoding, text):
    assert read(tmp_path, f"text,label\r\n{text},x\r\n".encode(encoding))["text"] == [text]
    is_guess = not encoding.startswith(("utf", "ascii"))
    assert ("see --encoding" in capsys.readouterr().err) == is_guess


def test_utf_8_that_is_ascii_until_its_end(tmp_path):
    (tmp_path / "data").write_text("plain words\n" * 50_000 + "café", "utf-8")
    assert read_text(tmp_path / "data").endswith("\ncafé")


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


@pytest.mark.parametrize(
    "row",
    [
        "Who?, Anna (Anna),Anna,7",
        "Who?, Anna (Anna), Anna, 6",
        "Who?,Anna (Anna),Anna,6.0",
        "Who?,Anna: Anna, Anna,5",
        'Who?,"Anna\r\n\r\n\n(Anna)\r\n",Anna,10',
        'Who?,"Anna\r\n\r\n\r\n(Anna)\r\n",Anna,8',  # counted before the file got CRLFs
    ],
)
@pytest.mark.parametrize("comma", [",", ", "])
def test_answer_start_picks_the_second_anna(tmp_path, row, comma):
    header = comma.join([*questions.COLUMNS, "Answer Start"])
    (tmp_path / "data").write_bytes(f"{header}\r\n{row}\r\n".encode())
    (found,) = questions.read(tmp_path / "data", None)
    start = found.context.rindex("Anna")
    assert questions.locate(found, found.answers[0]) == ((start, start + 4), False)
    assert found.written[slice(*found.as_written((start, start + 4)))] == "Anna"
    assert found.as_written((start, start + 4))[0] == found.written.rindex("Anna")


CONTEXT = "In 1987 Anna was 19.\r\nMuch later, in a far town, Anna met Anna Lee."
ASKED = [
    ("a", [("19", 17), ("was 19", 13)]),
    ("b", []),
    ("c", [("far town", 42)]),  # 3 too far on
    ("d", [("Anna", 10)]),  # 2 too far on, and far from the others
    ("e", [("Anna", 53)]),  # between two
    ("f", [("Bob", 0), ("Lee", 63)]),
    ("g", [("Bob", 0)]),
]


def nested():
    qas = [
        {
            "id": name,
            "question": "Who?",
            "answers": [{"text": x, "answer_start": y} for x, y in own],
        }
        for name, own in ASKED
    ]
    return {"version": "2", "data": [{"paragraphs": [{"qas": qas, "context": CONTEXT}]}]}


def flat():
    for name, own in ASKED:
        answers = {"text": [x for x, _ in own], "answer_start": [x for _, x in own]}
        yield json.dumps({"id": name, "question": "Who?", "context": CONTEXT, "answers": answers})


@pytest.mark.parametrize(
    "content", [json.dumps(nested()), json.dumps(nested(), indent=2), "\n".join(flat())]
)
def test_squad_with_several_answers_none_and_wrong_offsets(tmp_path, content):
    (tmp_path / "data").write_text(content, "utf-8-sig")
    found = questions.read(tmp_path / "data", None)
    assert [(x.id, [(y.text, int(y.start)) for y in x.answers]) for x in found] == ASKED
    kept, (mended, skipped) = questions.lessons(found)
    assert {x.id: span and x.as_written(span) for x, span in kept} == {
        "a": (17, 19),
        "b": None,
        "c": (39, 47),
        "d": (8, 12),
        "f": (63, 66),
    }
    assert mended.startswith("Mended 2 of 6 answers")
    assert skipped.startswith("2 of 6 answers are not in their context")
    with pytest.raises(ValueError, match=r"2 of 3 answers .* 'Anna', at .*(qas\[4\]|line 5)"):
        questions.lessons(found[4:])
    assert questions.locate(found[0], questions.Answer("19", "")) == ((17, 19), False)


@pytest.mark.parametrize(
    "old, new, message",
    [
        ('"version": "2",', '"version": "2"', "data, line 1, column 17: Expecting ','"),
        ('"context"', '"text"', r"data\[0\].paragraphs\[0\] is not in SQuAD's layout .*'context'"),
        ('"id": "c", "question"', '"query"', r"qas\[2\]: column 'question' is empty or missing"),
        ('"text": "Lee"', '"text": ""', r"qas\[5\]: column 'text' is empty"),
    ],
)
def test_bad_squad_names_the_place(tmp_path, old, new, message):
    (tmp_path / "data").write_text(json.dumps(nested()).replace(old, new))
    with pytest.raises(ValueError, match=message):
        questions.read(tmp_path / "data", None)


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
        (b"PK\3\4\0\0", "data is not plain text"),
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
        (b"\xef\xbb\xbftext,label\n\xc3\xa9,x\ny,\xc3", "data, line 3: not UTF-8"),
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


def test_an_empty_row_among_questions_matters_only_to_predict(tmp_path):
    (tmp_path / "data").write_text("question,context,answer\nWho?,Ann,Ann\n,,\nWho?,Bo,Bo\n")
    assert [x.context for x in questions.read(tmp_path / "data", None)] == ["Ann", "Bo"]
    with pytest.raises(ValueError, match="data, line 3: the row is empty"):
        questions.read(tmp_path / "data", None, labelled=False)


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
    first, second = conll.read(tmp_path / "data")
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
