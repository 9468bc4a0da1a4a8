"""Infilling, erasing, branches and speculation over HTTP. The model's weights are random, so any strategy will do."""

import itertools

import pytest

from diffulex import SamplingParams
from support import MASK
from support.server import events

pytestmark = pytest.mark.filterwarnings("ignore:.*not trained for")

CANVAS = {"temperature": 0, "max_tokens": 6, "decoding_strategy": "semi_ar"}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "max_tokens": 2}


def test_a_suffix_leaves_a_gap_and_counts_as_prompt(client, llm):
    asked = {"model": "m", "temperature": 0, "max_tokens": 6, "extra_body": {"decoding_strategy": "semi_ar"}}
    texts = []
    for suffix in (" hats.", " and then it shut for 12 weeks!"):
        expected = llm.generate(["Tom has"], SamplingParams(**CANVAS, suffix=suffix))[0]
        answer = client.completions.create(prompt="Tom has", suffix=suffix, **asked)
        given = len(llm.tokenizer.encode("Tom has")) + len(llm.tokenizer.encode(suffix, add_special_tokens=False))
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (given, 6)
        chunks = client.completions.create(prompt="Tom has", suffix=suffix, stream=True, **asked)
        assert answer.choices[0].text == "".join(chunk.choices[0].text for chunk in chunks) == expected.text
        texts.append(expected.text)
    assert texts[0] != texts[1]


def test_nulls_among_ids_are_holes(server, llm):
    prompts = [[None, 5, None, None, 7], [5, None, 9]]
    expected = llm.generate(prompts, SamplingParams(**CANVAS))
    answer = server.post("/v1/completions", prompt=prompts, **CANVAS).json()
    assert [choice["text"] for choice in answer["choices"]] == [output.text for output in expected]
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (4, 4)
    assert server.post("/v1/completions", prompt=prompts[0], **CANVAS).json()["choices"] == answer["choices"][:1]
    reply = server.post("/generate", prompt=prompts[0], **CANVAS).json()
    assert (reply["token_ids"], reply["finish_reason"]) == (expected[0].token_ids, "max_new_tokens_reached")


def test_an_empty_suffix_asks_for_nothing(server):
    for path, asked in [("/v1/completions", {"prompt": "Tom has", "max_tokens": 2}), ("/v1/chat/completions", CHAT)]:
        assert server.post(path, suffix="", **asked).status_code == 200


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"suffix": "!", "decoding_strategy": "block"}, "These can, on a model with full attention: "),
        ({"suffix": ["!"]}, "suffix must be a string"),
        ({"suffix": "word " * 100_000}, "The suffix is too long"),
        ({"suffix": "!", "max_tokens": 10**12}, "with its gaps it has"),
        ({"suffix": "!", "prompt": [5, None]}, "A prompt with holes takes no suffix"),
        ({"prompt": [5, None, "text"]}, "and no text"),
        ({"speculative_steps": 9}, "speculative_steps must be a whole number from 0 to 8"),
        (
            {"decoding_strategy": "lopa", "max_tokens": 512, "decoding_options": {"branches": 32, "block_size": 32}},
            "10240 rows in each step, and max_branch_rows is 4096",
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals(server, fields, message):
    response = server.post("/v1/completions", **{"prompt": "Tom has", **CANVAS, **fields})
    assert response.status_code == 400 and message in response.json()["error"]["message"]


@pytest.mark.parametrize("mode", [{}, {"stream_mode": "denoise"}], ids=str)
def test_a_chat_refuses_a_suffix_by_name(server, mode):
    error = server.post("/v1/chat/completions", suffix="!", **CHAT, **mode).json()["error"]
    assert error["param"] == "suffix" and "/v1/completions" in error["message"]


def test_the_schema_gives_the_bounds(server):
    schemas = server.http.get("/openapi.json").json()["components"]["schemas"]
    text, chat = (schemas[f"{name}Request"]["properties"] for name in ("Completion", "ChatCompletion"))
    assert (
        text["speculative_steps"]["anyOf"][0]["maximum"] == 8 and "4096 rows" in text["decoding_options"]["description"]
    )
    assert {"type": "string"} in text["suffix"]["anyOf"] and chat["suffix"]["enum"] == ["", None]


@pytest.mark.slow
def test_the_flags(start):
    server = start("demo", "--speculative-steps", 3, "--max-speculative-steps", 1, "--max-branch-rows", 0).ready()
    asked = {"prompt": "Question: Eva", "temperature": 0, "max_tokens": 24, "decoding_options": {"accept_threshold": 1}}
    own, plain = (server.post("/v1/completions", speculative_steps=n, **asked).json() for n in (None, 0))
    assert own["choices"] == plain["choices"]
    assert own["usage"]["nfe"] < own["usage"]["steps"] == plain["usage"]["steps"] == plain["usage"]["nfe"]
    assert "from 0 to 1" in server.post("/v1/completions", speculative_steps=2, **asked).text
    guided = server.post("/v1/completions", prompt="Eva", decoding_options={"cfg_scale": 1}, **CANVAS)
    assert "max_branch_rows is 0" in guided.text


def test_the_denoising_stream_names_what_was_erased(server, llm):
    wino = {"decoding_strategy": "wino", "decoding_options": {"block_size": 16, "accept_threshold": 0.3}}
    asked = {"temperature": 0, "max_tokens": 16, "ignore_eos": True, **wino}
    [output] = llm.generate(["Tom has"], SamplingParams(trace=True, **asked))
    *snapshots, _ = events(server.post("/generate", prompt="Tom has", stream=True, **asked))
    erased = sorted((write.step, write.offset) for write in output.trace if write.how == "erased")
    assert erased and [(each["steps"], offset) for each in snapshots for offset in each["erased"]] == erased
    for before, after in itertools.pairwise(snapshots):
        assert all(before["token_ids"][at] != MASK == after["token_ids"][at] for at in after["erased"])
