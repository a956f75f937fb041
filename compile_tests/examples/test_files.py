"""Are users' files read as they were meant, or refused with the place and the cause?"""

import pytest

from examples.classification import classes_in
from examples.common.tables import read_table
from examples.common.text import read_text
from examples.coreference import conll
from examples.question_answering import COLUMNS, answer_range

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
        ('label,text\nx,"Sum\n1,000"\ny,"a\nb"\n', [("Sum\n1,000", "x"), ("a\nb", "y")]),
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
    header = comma.join([*COLUMNS, "Answer Start"])
    (tmp_path / "data").write_bytes(f"{header}\r\n{row}\r\n".encode())
    (found,) = read_table(tmp_path / "data", None, COLUMNS, ["answer_start"])
    start = found["context"].rindex("Anna")
    assert answer_range(found) == (start, start + 4)
    with pytest.raises(ValueError, match=r"line 2: .* at answer_start 2, but at [01]\."):
        answer_range(found | {"answer_start": "2"})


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


def test_a_doubtful_quote_beside_a_true_one_gets_a_notice(tmp_path, capsys):
    read(tmp_path, 'label,text\nx,"two\nlines"\nx,"Best\ny,dull\nx,of 27"\n')
    assert "line 4: a quote joins this line and the next 2" in capsys.readouterr().err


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


def test_conll_with_spaces_in_its_cells_and_borders(tmp_path):
    lines = ["# begin document", "my doc\t0\t0\tNew York\t(1)", "my doc\t0\t1\tsleeps\t-"]
    (tmp_path / "data").write_text("\n".join([*lines, "# end document", "", "It (1)"]))
    assert [x.words for x in conll.read(tmp_path / "data")] == [["New York", "sleeps"], ["It"]]


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("1)|1)", "1)", r"line 2: mention \(1 is never closed"),
        ("VBD  -", "VBD  2)", r"line 7: 2\) closes a mention that was never opened"),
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
