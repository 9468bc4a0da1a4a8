"""Log-probabilities and token ids on /v1, through the official client."""

import json

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from diffulex import SamplingParams
from support import EOS, decode_file

# The client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

MESSAGES = [{"role": "user", "content": "Tom has 3 apples"}]
SAMPLED = {"model": "tiny", "temperature": 1.5, "max_tokens": 40, "seed": 5}
IDS = {"return_token_ids": True}


def close_to(values):
    return pytest.approx(values, abs=2e-3)


def test_a_completion_whole_and_streamed(client, llm):
    [expected] = llm.generate("Tom has", SamplingParams(1.5, 40, seed=5, logprobs=2))
    raw = client.completions.with_raw_response.create(prompt="Tom has", logprobs=2, **SAMPLED)
    [choice] = Completion.model_validate(json.loads(raw.text)).choices
    scores = choice.logprobs
    assert scores.token_logprobs == close_to(expected.logprobs) and choice.step_map == expected.step_map
    for token, logprob, best, theirs in zip(
        scores.tokens, scores.token_logprobs, scores.top_logprobs, expected.top_logprobs, strict=True
    ):
        assert best[token] == logprob and len(best) <= 3 and list(best.values())[:2] == close_to([*theirs.values()])
    whole = [pair for pair in zip(scores.tokens, scores.text_offset, strict=True) if not pair[0].startswith("bytes:")]
    assert 0 < len(whole) < len(scores.tokens)
    assert all(choice.text.startswith(token, offset) for token, offset in whole if token != "<|eos|>")

    chunks = client.completions.create(prompt="Tom has", logprobs=2, stream=True, extra_body=IDS, **SAMPLED)
    *pieces, last = [chunk.choices[0] for chunk in chunks]
    assert len(pieces) > 1 and last.logprobs is None
    for name in ("tokens", "text_offset"):
        assert [each for piece in pieces for each in getattr(piece.logprobs, name)] == getattr(scores, name)
    assert [token for piece in pieces for token in piece.token_ids] == expected.completion_ids
    assert pieces[0].prompt_token_ids == llm.tokenizer.encode("Tom has")
    assert "prompt_token_ids" not in pieces[1].model_extra


def test_a_chat_whole_and_streamed(client, llm):
    [expected] = llm.chat(MESSAGES, SamplingParams(1.5, 40, seed=5, logprobs=3, ignore_eos=True))
    asked = {"messages": MESSAGES, "logprobs": True, "extra_body": IDS | {"ignore_eos": True}, **SAMPLED}
    raw = client.chat.completions.with_raw_response.create(top_logprobs=3, **asked)
    answer = ChatCompletion.model_validate(json.loads(raw.text))
    content = answer.choices[0].logprobs.content
    assert [each.logprob for each in content] == close_to(expected.logprobs)
    assert [best.logprob for best in content[0].top_logprobs] == close_to([*expected.top_logprobs[0].values()])
    assert bytes(byte for each in content for byte in each.bytes).decode(errors="replace") == expected.text
    assert answer.choices[0].token_ids == expected.completion_ids
    assert len(answer.prompt_token_ids) == expected.prompt_tokens
    with client.chat.completions.stream(**asked) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices[0].logprobs.content
    assert [(each.token, each.top_logprobs) for each in streamed] == [(each.token, []) for each in content]


def test_the_clients_stream_helper_gathers_several_answers(client):
    for seed in range(3):
        asked = SAMPLED | {"messages": MESSAGES, "n": 4, "seed": seed * 10, "logprobs": True, "max_tokens": 8}
        whole = client.chat.completions.create(**asked).choices
        with client.chat.completions.stream(**asked) as stream:
            gathered = stream.until_done().current_completion_snapshot.choices
        assert [(each.index, each.message.content, each.finish_reason) for each in gathered] == [
            (each.index, each.message.content, each.finish_reason) for each in whole
        ]
        for ours, theirs in zip(gathered, whole, strict=True):
            assert [each.token for each in ours.logprobs.content] == [each.token for each in theirs.logprobs.content]


def test_the_body_that_trl_sends(server, llm):
    prompts, ids = ["Tom has", "3 apples"], {"return_token_ids": True, "return_tokens_as_token_ids": True}
    neutral = {"top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
    choices = server.post("/v1/completions", prompt=prompts, n=2, logprobs=0, **neutral, **ids, **SAMPLED).json()
    expected = llm.generate(prompts, SamplingParams(1.5, 40, n=2, seed=5, logprobs=0))
    for choice, output in zip(choices["choices"], expected, strict=True):
        assert choice["prompt_token_ids"] == llm.tokenizer.encode(prompts[choice["index"] // 2])
        assert choice["token_ids"] == output.completion_ids
        assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in output.completion_ids]
        assert choice["logprobs"]["token_logprobs"] == close_to(output.logprobs)
        assert [list(best) for best in choice["logprobs"]["top_logprobs"]] == [
            [t] for t in choice["logprobs"]["tokens"]
        ]


def test_the_eos_is_the_last_token_also_in_a_stream(client):
    case = next(case for case in decode_file("block.sdar")["cases"] if case["finish"] == "eos")
    asked = {"model": "tiny", "prompt": case["prompt_ids"], "temperature": 0, "max_tokens": case["max_tokens"]}
    asked |= {"logprobs": 0, "extra_body": IDS | {"decoding_options": case["options"]}}
    [choice] = client.completions.create(**asked).choices
    assert choice.token_ids == [*case["output_ids"], EOS] and len(choice.logprobs.tokens) == len(choice.token_ids)
    *pieces, _ = [chunk.choices[0] for chunk in client.completions.create(stream=True, **asked)]
    assert [each for piece in pieces for each in piece.logprobs.token_logprobs] == close_to(
        choice.logprobs.token_logprobs
    )
