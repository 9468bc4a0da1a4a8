import pytest

from diffulex.bench.tasks import puzzles
from support.bench import samples, summary

SUDOKU = {"Puzzle": "0401002010030310", "Solution": "2431312412434312"}


def countdown(doc, reply):
    return puzzles.judge_countdown(doc, puzzles.expression([[reply]], [doc]))["exact_match"]


def sudoku(doc, reply):
    return tuple(puzzles.judge_sudoku(doc, puzzles.grid([[reply]], [doc])).values())


@pytest.mark.parametrize(
    ("reply", "right"),
    [
        (r"\boxed{12 - 3 - 2} or rather <answer>\boxed{12 \div 3 \times 2}</answer>", 1),
        (r"\boxed{2 * 12 / 3 = 8}", 1),
        ("<answer>\n2 / (3 / 12)\n</answer>", 1),
        *((rf"\boxed{{{each}}}", 0) for each in ("8", "12 + 3 + 2", "12 - 2 - 2", "12 // 3 * 2", "12 - 3 2", "2 ** 3")),
        ("I give up.", 0),
    ],
)
def test_an_expression_must_use_each_number_once_and_reach_the_target(reply, right):
    assert countdown({"input": "12,3,2", "output": "8"}, reply) == right


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("1111111111111111 </reasoning><answer>\n2431 3124\n1243 4312\n</answer>", (1, 1)),
        ("<answer>The grid:\n```\n2431312412434312\n```</answer>", (1, 1)),
        ("It is 2431312412434312.", (1, 1)),
        ("<answer>2131312412434312</answer>", (1, 0)),
        ("<answer>24313</answer>", (3 / 9, 0)),
        ("0401002010030310", (0, 0)),
        ("I give up.", (0, 0)),
    ],
)
def test_a_sudoku_is_scored_by_its_blanks(reply, expected):
    assert sudoku(SUDOKU, reply) == expected


def test_generated_puzzles_follow_their_seed_and_their_solutions_score():
    sums, grids = (list(make(0, 256)["test"]) for make in (puzzles.countdowns, puzzles.sudokus))
    for make, rows in ((puzzles.countdowns, sums), (puzzles.sudokus, grids)):
        assert len(set(map(str, rows))) == 256
        assert list(make(0, 256)["test"]) == rows != list(make(1, 256)["test"])
    for doc in sums:
        assert eval(doc["solution"]) == pytest.approx(int(doc["output"])) and countdown(doc, doc["solution"])
    for doc in grids:
        cells = [(cell // 4, cell % 4, digit) for cell, digit in enumerate(doc["Solution"])]
        assert all(
            len(set(kind)) == 16
            for kind in zip(*(((r, d), (c, d), (r // 2, c // 2, d)) for r, c, d in cells), strict=True)
        )
        assert doc["Puzzle"].count("0") == 8 and sudoku(doc, doc["Solution"]) == (1, 1)


@pytest.mark.slow
def test_they_run_offline_and_on_files_with_d1s_fields(bench):
    for name in ("countdown", "sudoku"):
        (sample,) = samples(bench(f"task={name}", "eval.dataset_limit=1", "eval.max_tokens=2"))
        assert sample["prompt"].endswith("<reasoning>") and sample["score"] == 0
    files = {
        "countdown": bench.data("sums.jsonl", [{"input": "12,3,2", "output": "8"}]),
        "sudoku": bench.write("grids.csv", "Puzzle,Solution\n" + ",".join(SUDOKU.values())),
    }
    script = bench.scripted({"[12, 3, 2]": "<answer>12/3*2</answer>", SUDOKU["Puzzle"]: SUDOKU["Solution"]})
    for name, file in files.items():
        assert summary(bench(f"task={name}", f"eval.dataset_data_files={file}", script))["accuracy"] == 1
