"""The /v1 routes, through the official client and lm-eval."""

import json
import shutil

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from transformers import PreTrainedTokenizerFast

from diffulex import SamplingParams
from support import checkpoint, decode_file
from support.server import SDAR, answer_on, events

# The client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Tom has 3 apples, 日本 😀"}]
GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": 24}


def test_models(client):
    assert [(model.id, model.owned_by) for model in client.models.list()] == [("tiny", "diffulex")]
    assert client.models.retrieve("tiny") == client.models.list().data[0]
    with pytest.raises(openai.NotFoundError, match="org/tiny"):
        client.models.retrieve("org/tiny")


def test_chat_gives_the_librarys_answer_and_true_usage(client, llm):
    (expected,) = llm.chat(MESSAGES, SamplingParams(0.7, 24, seed=5, top_p=0.9))
    raw = client.chat.completions.with_raw_response.create(
        model="any name", messages=MESSAGES, temperature=0.7, max_completion_tokens=24, seed=5, top_p=0.9
    )
    answer = ChatCompletion.model_validate(json.loads(raw.text))
    assert (answer.choices[0].message.role, answer.choices[0].message.content) == ("assistant", expected.text)
    usage, tokens = answer.usage, len(expected.token_ids)
    assert (usage.prompt_tokens, usage.completion_tokens) == (expected.prompt_tokens, tokens)
    assert (usage.total_tokens, usage.nfe) == (expected.prompt_tokens + tokens, expected.nfe)


def test_chat_stream_is_in_openais_format(client, server):
    whole = client.chat.completions.create(messages=MESSAGES, **GREEDY)
    with client.chat.completions.stream(messages=MESSAGES, stream_options={"include_usage": True}, **GREEDY) as stream:
        stream.until_done()
        gathered = stream.current_completion_snapshot
    assert gathered.choices[0].message.content == whole.choices[0].message.content
    assert gathered.choices[0].message.role == "assistant"
    assert gathered.usage.total_tokens == whole.usage.total_tokens
    sent = events(server.post("/v1/chat/completions", messages=MESSAGES, stream=True, **GREEDY))
    chunks = [ChatCompletionChunk.model_validate(chunk) for chunk in sent]
    assert len(chunks) > 2
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert len({chunk.id for chunk in chunks}) == 1
    assert all(chunk.usage is None for chunk in chunks)


@pytest.mark.parametrize("strategy", ["block", "multi_bd"])
def test_strategy_and_options_per_request_give_the_authors_tokens(client, llm, strategy):
    for case in decode_file(f"{strategy}.sdar")["cases"]:
        extra = {"decoding_strategy": strategy, "decoding_options": case["options"]}
        answer = client.completions.create(
            model="tiny", prompt=case["prompt_ids"], temperature=0, max_tokens=case["max_tokens"], extra_body=extra
        )
        assert answer.choices[0].text == llm.tokenizer.decode(case["output_ids"])
        assert answer.choices[0].finish_reason == {"eos": "stop", "length": "length"}[case["finish"]]
        assert answer.usage.completion_tokens == len(case["output_ids"])


def test_chat_takes_a_strategy_too(client, llm):
    extra = {"decoding_strategy": "multi_bd", "decoding_options": {"accept_threshold": 0.1}}
    (expected,) = llm.chat(MESSAGES, SamplingParams(0, 24, **extra))
    answer = client.chat.completions.create(messages=MESSAGES, extra_body=extra, **GREEDY)
    assert (answer.choices[0].message.content, answer.usage.nfe) == (expected.text, expected.nfe)
    assert expected.nfe != llm.chat(MESSAGES, SamplingParams(0, 24))[0].nfe


@pytest.mark.parametrize(("extra", "reason"), [({"max_nfe": 2}, "max_nfe"), ({"max_repetition_run": 1}, "repetition")])
def test_an_answer_that_is_cut_off_ends_with_length(client, extra, reason):
    (choice,) = client.completions.create(prompt="Tom has", extra_body=extra, **GREEDY).choices
    assert (choice.finish_reason, choice.stop_reason) == ("length", reason)


def test_prompt_lists_and_n(client, server, llm):
    prompts, asked = ["Tom has", "How many"], {"model": "tiny", "max_tokens": 12, "seed": 3, "n": 2}
    expected = [llm.generate(each, SamplingParams(1, 12, seed=seed))[0] for each in prompts for seed in (3, 4)]
    answer = Completion.model_validate(server.post("/v1/completions", prompt=prompts, **asked).json())
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(each.text for each in expected))
    assert answer.usage.prompt_tokens == expected[0].prompt_tokens + expected[2].prompt_tokens
    assert answer.usage.completion_tokens == sum(len(each.token_ids) for each in expected)
    texts = [""] * 4
    for chunk in client.completions.create(prompt=[llm.tokenizer.encode(p) for p in prompts], stream=True, **asked):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [each.text for each in expected]


def test_streamed_pieces_add_up_across_characters_and_stop_strings(client, llm):
    extra, decode = {"ignore_eos": True, "decoding_options": {"steps_per_block": 2}}, llm.tokenizer.decode
    free = llm.generate(["Tom has"] * 16, [SamplingParams(2, 40, seed=seed, **extra) for seed in range(16)])
    assert sum(each.text != "".join(decode([token]) for token in each.token_ids) for each in free) > 3
    # A block has 4 tokens, so the text of 6 tokens crosses from one into the next. Its start alone is a false alarm.
    crossing = [each.text[len(decode(each.token_ids[:20])) : len(decode(each.token_ids[:26]))] for each in free[:8]]
    for stops in ([], crossing + [stop[:3] + "\0" for stop in crossing]):
        asked = {"model": "tiny", "prompt": "Tom has", "temperature": 2, "max_tokens": 40, "seed": 0, "n": 16}
        texts, reasons = [""] * 16, [None] * 16
        for chunk in client.completions.create(stream=True, stop=stops, extra_body=extra, **asked):
            (choice,) = chunk.choices
            texts[choice.index] += choice.text
            reasons[choice.index] = choice.finish_reason
        whole = client.completions.create(stop=stops, extra_body=extra, **asked).choices
        cuts = [min((each.text.index(stop) for stop in stops if stop in each.text), default=None) for each in free]
        expected = [each.text[:cut] for each, cut in zip(free, cuts, strict=True)]
        assert texts == [choice.text for choice in whole] == expected
        assert (
            reasons == [choice.finish_reason for choice in whole] == ["length" if c is None else "stop" for c in cuts]
        )


@pytest.mark.parametrize("chat", [True, False])
def test_an_unsupported_field_is_named_and_disturbs_no_stream(server, llm, chat):
    server.hold()
    stream = server.send("/v1/completions", {"prompt": "Tom has", "stream": True, **GREEDY})
    server.step()
    path, asked = ("/v1/chat/completions", {"messages": MESSAGES}) if chat else ("/v1/completions", {"prompt": "a"})
    unsupported = [
        ("logprobs", 0 if chat else True),
        ("logprobs", 21),
        ("prompt_logprobs", 1),
        ("top_logprobs", 3),
        ("echo", True if chat else "twice"),
        ("best_of", 2),
        ("output_attentions", [0]),
        ("presence_penalty", 0.5),
        ("frequency_penalty", 1),
        ("logit_bias", {"five": 100}),
        ("response_format", {"type": "json_schema", "json_schema": {"name": "x"}}),
        ("tool_choice", "required"),
        ("chat_template", "{{ 1 }}"),
        ("repetition_penalty", 1.2),
        ("stream_options", {"include_obfuscation": True}),
        ("trace", True),
        ("temprature", 0),
    ]
    for name, value in unsupported:
        response = server.post(path, **asked, **{name: value})
        assert (response.status_code, response.json()["error"]["param"]) == (400, name)
        assert name in response.json()["error"]["message"]
    assert "Did you mean 'temperature'?" in response.text
    server.release()
    text = "".join(chunk["choices"][0]["text"] for chunk in events(answer_on(stream)))
    assert text == llm.generate("Tom has", SamplingParams(0, 24))[0].text


def test_values_that_ask_for_nothing_are_accepted(client):
    neutral = {"n": 1, "presence_penalty": 0.0, "logprobs": False, "logit_bias": {}, "stop": None, "user": "me"}
    assert client.completions.create(prompt="Tom", suffix="", **neutral, **GREEDY).choices[0].logprobs is None
    answer = client.chat.completions.create(messages=MESSAGES, response_format={"type": "text"}, **neutral, **GREEDY)
    assert answer.usage.completion_tokens > 0


@pytest.mark.parametrize("name", ["chat_template", "tokenize", "add_generation_prompt", "max_length", "eos_token"])
def test_a_client_sets_no_argument_of_the_template(client, name):
    with pytest.raises(openai.BadRequestError, match=name):
        client.chat.completions.create(messages=MESSAGES, extra_body={"chat_template_kwargs": {name: "x"}}, **GREEDY)


def test_text_parts_are_joined_for_a_template_that_reads_strings(client):
    def ask(content):
        return client.chat.completions.create(messages=[{"role": "user", "content": content}], **GREEDY).choices

    assert ask([{"type": "text", "text": "Tom has"}, {"type": "text", "text": "3"}]) == ask("Tom has\n3")
    with pytest.raises(openai.BadRequestError, match="image_url"):
        ask([{"type": "image_url", "image_url": {"url": "data:,"}}])


TEMPLATE = (
    "{{ tools | tojson }} {{ mood }}{% for m in messages %} {{ m.role }} {{ m.name }} {{ m.tool_call_id }}:"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}[{{ p.text }}]{% endfor %}{% endif %}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}({{ call.function.arguments | tojson }}){% endfor %}"
    "{% endfor %}{% if add_generation_prompt %} assistant:{% endif %}"
)


def tokenizer_with(folder, template):
    folder.mkdir()
    shutil.copy(f"{checkpoint('sdar')}/tokenizer.json", folder)
    settings = {"eos_token": "<|eos|>", "mask_token": "<|mask|>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.slow
def test_messages_reach_the_template_whole(start, tmp_path, llm):
    folder = tokenizer_with(tmp_path / "tokenizer", TEMPLATE)
    tools = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]

    def history(arguments):
        call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": arguments}}
        return [
            {"role": "user", "name": "Tom", "content": [{"type": "text", "text": "1"}, {"type": "text", "text": "2"}]},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c1", "content": "3"},
        ]

    ids = PreTrainedTokenizerFast.from_pretrained(folder).apply_chat_template(
        history({"a": 1}), tools=tools, add_generation_prompt=True, mood="glad"
    )["input_ids"]
    assert 'glad user Tom :[1][2] assistant  :add({"a": 1}) tool  c1:3' in llm.tokenizer.decode(ids)
    messages = history('{"a":1}')
    messages[1]["content"] = None
    server = start(*SDAR, "--tokenizer-path", folder).ready()
    answer = server.post(
        "/v1/chat/completions", messages=messages, tools=tools, chat_template_kwargs={"mood": "glad"}, **GREEDY
    ).json()
    assert answer["usage"]["prompt_tokens"] == len(ids)
    assert answer["choices"][0]["message"]["content"] == llm.generate([ids], SamplingParams(0, 24))[0].text


@pytest.mark.slow
def test_without_a_template_only_the_originals_clients_get_role_lines(start, tmp_path, llm):
    server = start(*SDAR, "--tokenizer-path", tokenizer_with(tmp_path / "tokenizer", None)).ready()
    asked = {"messages": [{"role": "user", "content": "Hi"}], **GREEDY}
    refusal = server.post("/v1/chat/completions", **asked)
    assert refusal.status_code == 400
    assert "no chat template" in refusal.text
    answer = server.post("/v1/chat/completions", stream_mode="block_append", **asked).json()
    expected = llm.generate("user: Hi\nassistant:", SamplingParams(0, 24))[0]
    assert answer["choices"][0]["message"]["content"] == expected.text


@pytest.mark.parametrize("settings", [{"batch_size": 2}, {"tokenized_requests": False, "num_concurrent": 2}])
def test_lm_eval_local_completions(server, llm, monkeypatch, settings):
    from lm_eval.api.instance import Instance
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    monkeypatch.setenv("OPENAI_API_KEY", server.key)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    model = LocalCompletionsAPI(
        base_url=f"{server.url}/v1/completions",
        model="tiny",
        tokenizer=checkpoint("sdar"),
        tokenizer_backend="huggingface",
        max_retries=1,
        **settings,
    )
    prompts = ["Question: 1 + 1\nAnswer:", "Tom has", "How many apples"]
    generation = {"until": ["Question:", " d"], "do_sample": False, "max_gen_toks": 20}
    requests = [Instance("generate_until", {}, (prompt, generation), index) for index, prompt in enumerate(prompts)]
    expected = llm.generate(prompts, SamplingParams(0, 20, stop=generation["until"]))
    assert model.generate_until(requests) == [output.text for output in expected]
