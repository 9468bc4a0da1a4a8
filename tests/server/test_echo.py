"""A completion's `echo`. transformers gives the right log-probabilities."""

import contextlib

import pytest
import torch
from tokenizers.processors import TemplateProcessing
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from support import EOS, checkpoint
from support.server import RiggedServer, events

TEXT = "/v1/completions"
ASKED = {"echo": True, "logprobs": 2, "temperature": 0.5, "seed": 0, "max_tokens": 3, "ignore_eos": True}


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = PreTrainedTokenizerFast.from_pretrained(checkpoint("sdar"))
    opening = TemplateProcessing("<|bos|> $A", special_tokens=[("<|bos|>", tokenizer.convert_tokens_to_ids("<|bos|>"))])
    tokenizer.backend_tokenizer.post_processor = opening
    return tokenizer


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=320, eos_token_id=EOS, initializer_range=0.3, **sizes))


@pytest.fixture(scope="module")
def causal(tmp_path_factory, model, tokenizer):
    """Its pool and its budget are small, so that long prompts are split and preempted."""
    model.save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    tokenizer.save_pretrained(folder)
    flags = ["--num-pages", 50, "--page-size", 16, "--max-num-batched-tokens", 200]
    with contextlib.closing(RiggedServer(folder / "log", [folder, "--device", "cpu", *flags])) as server:
        yield server.ready()


def gathered(response):
    """A stream's choices, as an unstreamed answer has them."""
    choices = {}
    for piece in (choice for chunk in events(response) for choice in chunk["choices"]):
        choice = choices.setdefault(piece["index"], {"text": "", "logprobs": {}})
        choice["text"] += piece["text"]
        for name, values in (piece["logprobs"] or {}).items():
            choice["logprobs"].setdefault(name, []).extend(values)
    return [choices[index] for index in sorted(choices)]


@pytest.mark.parametrize("stream", [False, True])
def test_the_prompts_tokens_get_transformers_log_probabilities(causal, model, tokenizer, stream):
    long = torch.randint(320, (600,), generator=torch.manual_seed(1)).tolist()
    prompts = [long, long[:300], [7]]
    response = causal.post(TEXT, prompt=prompts, n=2, stream=stream, **ASKED)
    plain = causal.post(TEXT, prompt=prompts, n=2, **ASKED | {"echo": False}).json()["choices"]
    for index, choice in enumerate(gathered(response) if stream else response.json()["choices"]):
        ids, scores = prompts[index // 2], choice["logprobs"]
        theirs = model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1).detach()
        own = [None, *theirs[range(len(ids) - 1), ids[1:]].tolist(), *plain[index]["logprobs"]["token_logprobs"]]
        assert scores["token_logprobs"] == pytest.approx(own, abs=2e-3) and scores["top_logprobs"][0] is None
        best = [max(each.values()) for each in scores["top_logprobs"][1 : len(ids)]]
        assert best == pytest.approx(theirs.max(-1).values.tolist(), abs=2e-3)
        assert choice["text"] == tokenizer.decode(ids) + plain[index]["text"]
        assert scores["text_offset"][len(ids)] == len(tokenizer.decode(ids))


def test_a_text_comes_back_as_it_was_sent_with_each_token_at_its_offset(causal):
    prompt = "Tom has 日本 apples"
    answer = causal.post(TEXT, prompt=prompt, **ASKED | {"max_tokens": 0}).json()
    (choice,), usage = answer["choices"], answer["usage"]
    assert (choice["text"], choice["finish_reason"], usage["completion_tokens"]) == (prompt, "length", 0)
    first, *rest = zip(choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"], strict=True)
    assert first == ("<|bos|>", 0) and len(rest) + 1 == usage["prompt_tokens"]
    assert all(prompt.startswith(("日", "本") if "bytes:" in token else token, at) for token, at in rest)
    assert causal.post(TEXT, prompt=[5, 320], **ASKED).status_code == 400


def test_lm_eval_scores_choices_through_it(causal, model, monkeypatch):
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    client = LocalCompletionsAPI(base_url=causal.url + TEXT, model="m", tokenizer=checkpoint("sdar"), max_retries=1)
    theirs = model(torch.tensor([[5, 6, 7]])).logits[0, -1].log_softmax(-1).detach()
    tokens = [int(theirs.argmax()), int(theirs.argmin())]
    scores = client._loglikelihood_tokens([(None, [5, 6, 7], [token]) for token in tokens])
    assert scores == [(pytest.approx(float(theirs[token]), abs=2e-3), token == tokens[0]) for token in tokens]


def test_a_diffusion_model_echoes_and_says_why_it_gives_no_scores(server):
    asked = {"prompt": "Tom has", "temperature": 0, "max_tokens": 4}
    (plain,), (echoed,) = (server.post(TEXT, **asked, echo=echo).json()["choices"] for echo in (False, True))
    assert echoed["text"] == "Tom has" + plain["text"]
    for more, cause in [
        ({"logprobs": 0}, "left to right"),
        ({"suffix": "!", "decoding_strategy": "semi_ar"}, "suffix"),
    ]:
        error = server.post(TEXT, **asked, echo=True, **more).json()["error"]
        assert error["param"] == "echo" and cause in error["message"]
