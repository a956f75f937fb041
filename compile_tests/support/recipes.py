"""Runs a recipe on the files that compile_tests/examples/recipes/conftest.py makes."""

import json

WORDS = "one two small large water stone house river walks finds keeps under over with and".split()  # noqa: SIM905


def run(recipe, *arguments):
    return recipe.main([str(x) for x in (*arguments, "--disable-tqdm", "true")])


def on_task(files, task, out, steps, rate=3e-3):
    data = ["--train", files / f"{task}-train", "--eval", files / f"{task}-eval", "--out", out]
    return [*data, "--model", files / "model", "--max-steps", steps, "--learning-rate", rate]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def lines_of(path):
    return list(map(json.loads, path.read_text().splitlines()))


def last_log(checkpoint):
    state = json.loads((checkpoint / "trainer_state.json").read_text())
    return state | (state["log_history"] or [{}])[-1]
