"""Are files of questions read as they were meant, or refused with the place and the cause?"""

import json

import pytest

from examples.question_answering import files as questions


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


def test_an_empty_row_among_questions_matters_only_to_predict(tmp_path):
    (tmp_path / "data").write_text("question,context,answer\nWho?,Ann,Ann\n,,\nWho?,Bo,Bo\n")
    assert [x.context for x in questions.read(tmp_path / "data", None)] == ["Ann", "Bo"]
    with pytest.raises(ValueError, match="data, line 3: the row is empty"):
        questions.read(tmp_path / "data", None, labelled=False)
