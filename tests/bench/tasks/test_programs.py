import pytest

from diffulex.bench.tasks.programs import humaneval_programs, mbpp_programs

PROMPT = 'import math\n\ndef half(n):\n    return n / 2\n\ndef triple(n):\n    """Three times n."""\n'
CODE = "def triple(n):\n    return 3 * n\n"


def runs(program, tests):
    exec(f"{program}\n{tests}", names := {})
    return "triple" in names


@pytest.mark.parametrize(
    "reply",
    [
        "    return math.floor(3 * n)",
        "    return 3 * n\n```\nFor example:\n```python\nprint(triple(input()))\n```",
        f"Here it is, with a note:\n```python\n{CODE}```\nIt's short.",
        f"```\n{CODE}",
        f"```python\n{CODE}\nassert triple(1) == 4\nn = int(input())\nif True:\n    input()\n```",
        "```python\ndef triple(n):\n    return times(n)\n\nK: int = 3\n\ndef times(n):\n    return K * n\n```",
        f"{CODE}\nThis returns three times n, doesn't it?",
        "    return 3 * n\n\nprint(triple(",
        f"```py\n{CODE}```".replace("\n", "\r\n"),
    ],
)
def test_a_right_function_is_found_and_keeps_the_helpers_that_its_tests_use(reply):
    doc = {"prompt": PROMPT, "entry_point": "triple", "test": "assert triple(half(4)) == 6"}
    ((program,),) = humaneval_programs([[reply]], [doc])
    assert runs(program, doc["test"])


@pytest.mark.parametrize(
    "reply", [f"{CODE}```", f"First:\n```bash\npip list\n```\n```python\n{CODE}```", "triple = lambda n: 3 * n"]
)
def test_without_an_entry_point_the_tests_name_the_function(reply):
    ((program,),) = mbpp_programs([[reply]], [{"test_list": ["assert abs(triple(-2)) == 6"]}])
    assert runs(program, "assert triple(2) == 6")


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        ("", AssertionError),
        ("Sure:\n```python\ndef triple(n):\n    return (\n```", SyntaxError),
        ("def triple(n, n):\n    return n", SyntaxError),
        ("    return \0", (SyntaxError, ValueError)),
        (f"```python\ndef triple(n):\n    return n\n```\nOr:\n```python\n{CODE}```", AssertionError),
    ],
)
def test_a_reply_gets_one_try_and_fails_for_its_own_cause(reply, error):
    ((program,),) = humaneval_programs([[reply]], [{"prompt": PROMPT, "entry_point": "triple", "test": ""}])
    with pytest.raises(error):
        runs(program, "assert triple(2) == 6")
