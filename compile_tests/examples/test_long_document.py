"""Does the demo show, on real weights, what a cut misses?"""

import pytest

from compile_tests.support.models import saved, tiny
from examples import long_document


def demo(*arguments):
    long_document.main([str(x) for x in arguments])


@pytest.mark.sweep
@pytest.mark.filterwarnings("error::UserWarning")
def test_the_whole_document_answers_what_its_start_cannot(capsys):
    demo()
    printed = capsys.readouterr().out
    assert printed.count("cut          right") == 1
    assert printed.count("with lfattn  right") >= 3


@pytest.mark.sweep
def test_a_text_of_ones_own(tmp_path, capsys):
    filler = "The road runs north along the river, past farms and low hills.\r\n" * 45
    (tmp_path / "text").write_text(filler + "Clara Voss designed it.", encoding="utf-8-sig")
    demo("--text", tmp_path / "text", "--question", "Who designed it?")
    printed = capsys.readouterr().out
    assert "with lfattn  Clara Voss  [99% in]" in printed
    assert printed.count("Clara Voss") == 2


def test_a_model_that_was_never_taught_to_answer_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="was not trained to answer questions"):
        demo("--model", saved(tiny("bert"), tmp_path))


def test_unreadable_text_names_the_file_and_the_fix(tmp_path):
    (tmp_path / "old.txt").write_bytes("café au lait".encode("cp1252"))
    with pytest.raises(SystemExit, match=r"old\.txt can't be read.*--encoding"):
        demo("--text", tmp_path / "old.txt", "--question", "What?")
