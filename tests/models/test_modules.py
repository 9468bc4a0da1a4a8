"""Models that run as torch modules, held to the golden files and to plain loops."""

import json
import os
import re

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from diffulex import Diffulex, SamplingParams, UsageError
from diffulex.cli import main
from diffulex.strategies.autoregressive import Autoregressive
from diffulex.strategies.fast_dllm_v1 import FastDLLMv1
from support import GOLDEN, OUTSIDE_DATA, answer, checkpoint, decode_file, load, run_golden
from support.models import CHECKPOINTS, copy_of, edit_json, edit_tensors
from support.pairs import params

pytestmark = pytest.mark.filterwarnings("ignore:.*not trained for")

PROMPTS = [[17, 250, 3, 99, 141, 58, 188, 7, 31, 200], [5, 6, 7], [9, 8, 7, 6]]


def stock_qwen3(**more):
    from transformers import Qwen3Config, Qwen3ForCausalLM

    values = json.loads((CHECKPOINTS / "sdar" / "config.json").read_text())
    config = Qwen3Config(**{key: values[key] for key in values.keys() - {"model_type", "auto_map", "architectures"}})
    return Qwen3ForCausalLM.from_pretrained(checkpoint("sdar"), config=config, **more)


@pytest.fixture(scope="module")
def qwen3():
    return Diffulex(stock_qwen3(), tokenizer_path=checkpoint("sdar"), page_size=3)


@pytest.mark.parametrize(("name", "attention"), [("block.sdar", "sdpa"), ("multi_bd.sdar", "eager")])
def test_stock_qwen3_passes_sdars_golden_cases(name, attention, capsys):
    file, module = decode_file(name), stock_qwen3(attn_implementation=attention).train()
    llm = Diffulex(module, tokenizer_path=checkpoint("sdar"), decoding_strategy=file["strategy"], num_pages=12)
    run_golden(llm, file["cases"])
    assert re.search("alignment no_shift.*This is the slow path", capsys.readouterr().err) and module.training


@pytest.mark.parametrize("variant", ["d2f", "semi_ar-guided", "dmax", "wino", "lopa-block", "fast_dllm_v1-none"])
def test_a_module_gives_the_decoders_tokens_with_speculation_and_a_warm_cache(qwen3, variant):
    expected = load("sdar").generate(PROMPTS, params(variant, max_tokens=8))
    for steps in (0, 2):
        outputs = qwen3.generate(PROMPTS, params(variant, max_tokens=8, speculative_steps=steps))
        assert [(each.token_ids, each.error) for each in outputs] == [(each.token_ids, None) for each in expected]


def test_a_causal_module_is_shifted_for_a_strategy_that_needs_it():
    module = stock_qwen3()
    llm = Diffulex(module, tokenizer_path=checkpoint("sdar"), decoding_strategy="autoregressive")
    expected = module.generate(torch.tensor(PROMPTS[:1]), max_new_tokens=6, do_sample=False)[0, 10:]
    assert llm.generate(PROMPTS, SamplingParams(0, 6))[0].token_ids == expected.tolist()


class Bare(nn.Module):
    """It takes nothing but ids, and every position sees all others."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(320, 8), nn.Linear(8, 320)

    def forward(self, input_ids):
        vectors = self.table(input_ids)
        return self.head(vectors + vectors.roll(1, 1) + vectors.mean(1, keepdim=True))


def plain_loop(module, canvas, mask, tokens, block_of=lambda position: 0):
    """LLaDA's sampler, with one token a step."""
    holes = [position for position, token in enumerate(canvas) if token is None]
    ids, left = torch.tensor([[mask if token is None else token for token in canvas]]), list(holes)
    while left:
        with torch.no_grad():
            output = module(input_ids=ids)
        logits = getattr(output, "logits", output)[0, :, :tokens].index_fill(1, torch.tensor([mask]), -torch.inf)
        confidence, candidates = logits.softmax(-1).max(-1)
        best = max((each for each in left if block_of(each) == block_of(left[0])), key=confidence.__getitem__)
        ids[0, best] = candidates[best]
        left.remove(best)
    return ids[0, holes].tolist()


def test_a_bare_module_runs_under_its_own_attention_alone():
    llm = Diffulex(module := Bare(), tokenizer_path=checkpoint("sdar"))
    outputs = llm.generate(PROMPTS, SamplingParams(0, 5, ignore_eos=True))
    assert [each.token_ids for each in outputs] == [plain_loop(module, [*p, *[None] * 5], 319, 320) for p in PROMPTS]
    with pytest.raises(
        UsageError, match=r"needs an attention mask of its own.* choices: daedal, prophet, semi_ar, timestep\."
    ):
        llm.generate(PROMPTS, SamplingParams(decoding_strategy="block"))


def test_a_stale_cache_is_refused_whether_it_is_declared_or_not(qwen3):
    with pytest.raises(UsageError, match=r"needs a stale K/V cache.* Valid choices: bd3lm, block"):
        qwen3.generate(PROMPTS, params("fast_dllm_v1-dual"))

    class Silent(FastDLLMv1):
        def needs(self):
            return set()

    assert "needs a stale K/V cache" in qwen3.generate(PROMPTS, SamplingParams(0, 8, decoding_strategy=Silent))[0].error


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (nn.Linear(2, 2), {}, "must take `input_ids`"),
        (Bare(), {"tokenizer_path": None}, "needs tokenizer_path"),
        (Bare(), {"dtype": "bfloat16"}, "the module's is float32"),
        (Bare(), {"tensor_parallel_size": 2}, "can't be split"),
        (Bare(), {"quantization": "int8"}, "quantization doesn't apply"),
    ],
)
def test_what_a_module_cannot_do_is_refused(module, options, message):
    with pytest.raises(UsageError, match=message):
        Diffulex(module, **{"tokenizer_path": checkpoint("sdar"), **options})


def test_a_function_in_a_file_gives_the_module_to_a_command(tmp_path, capsys):
    (tmp_path / "mine.py").write_text(
        "from transformers import AutoModelForMaskedLM\n"
        f"def load(): return AutoModelForMaskedLM.from_pretrained({checkpoint('modernbert')!r})\n"
    )
    texts = []
    for model in (f"{tmp_path / 'mine.py'}:load", checkpoint("modernbert")):
        assert main(["generate", "--model", model, "--raw", "--max-tokens", "6", "--device", "cpu", "hello"]) == 0
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1] != "\n"


def test_modernbert_passes_its_golden_files_in_a_batch_and_in_a_tight_pool():
    cases, llm = decode_file("semi_ar.modernbert")["cases"], load("modernbert")
    assert (llm.config.decoding_strategy, llm.config.model.stop_texts) == ("semi_ar", ("[/Answer]",))
    expected = list(map(answer, run_golden(llm, cases)))
    llm.reconfigure(device="cpu", page_size=7, num_pages=16, max_num_batched_tokens=70)
    assert list(map(answer, run_golden(llm, cases))) == expected
    tensors = load_file(GOLDEN / "forward" / "modernbert.safetensors")
    for case in {name.rpartition(".")[0] for name in tensors}:
        logits = llm._backend.runner.model(tensors[f"{case}.input_ids"].long()[None]).logits[0]
        torch.testing.assert_close(logits, tensors[f"{case}.logits"], atol=2e-3, rtol=0)


def test_modernberts_reply_ends_at_its_stop_text(tmp_path):
    from transformers import PreTrainedTokenizerFast

    folder = copy_of(CHECKPOINTS / "modernbert", tmp_path)
    [whole] = load("modernbert").generate(PROMPTS[:1], SamplingParams(0, 8, ignore_eos=True))
    saved, last = json.loads((folder / "tokenizer.json").read_text()), whole.token_ids[-1]
    spelling = PreTrainedTokenizerFast.from_pretrained(folder).convert_ids_to_tokens(last)
    saved["model"]["vocab"]["[/Answer]"] = saved["model"]["vocab"].pop(spelling)
    edit_json(folder / "tokenizer.json", model=saved["model"] | {"merges": []})
    [output] = Diffulex(folder, device="cpu").generate(PROMPTS[:1], SamplingParams(0, 8))
    assert output.finish_reason == "stop" and "[/Answer]" not in output.text


def test_a_masked_language_model_that_lacks_a_tensor_is_an_error(tmp_path):
    folder = copy_of(CHECKPOINTS / "modernbert", tmp_path)
    edit_tensors(folder / "model.safetensors", {"head.dense.weight": ...})
    with pytest.raises(UsageError, match=r"lacks the tensors head\.dense\.weight"):
        Diffulex(folder, device="cpu")


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("DIFFULEX_TEST_HUB"), reason="It downloads real weights.")
@pytest.mark.parametrize("name", ["answerdotai/ModernBERT-base", "FacebookAI/roberta-base"])
def test_real_weights_give_the_tokens_of_a_plain_loop(name):
    from transformers import AutoModelForMaskedLM, AutoTokenizer

    file = OUTSIDE_DATA / "gsm8k" / "test.jsonl"
    if not file.exists():
        pytest.skip("There is no GSM8K.")
    llm, module = Diffulex(name, device="cpu", block_size=4), AutoModelForMaskedLM.from_pretrained(name)
    tokenizer = AutoTokenizer.from_pretrained(name)
    questions = [json.loads(line)["question"] for line in file.read_text().splitlines()[1:3]]
    texts, ids = [tokenizer(each).input_ids for each in questions], (tokenizer.mask_token_id, len(tokenizer))
    gapped = [[None if at % 9 in (4, 5) and at < 25 else token for at, token in enumerate(text)] for text in texts]
    outputs = llm.generate([*questions, *gapped], SamplingParams(0, 8, ignore_eos=True))
    expected = [plain_loop(module, [*t, *[None] * 8], *ids, lambda at, t=t: (at - len(t)) // 4) for t in texts]
    expected += [plain_loop(module, canvas, *ids, lambda at: at // 4) for canvas in gapped]
    assert [output.token_ids for output in outputs] == expected


def test_a_strategy_that_swaps_keeps_its_tokens_on_a_module():
    class Swapping(Autoregressive):
        swaps = True

    llm = Diffulex(
        stock_qwen3(), tokenizer_path=checkpoint("sdar"), decoding_strategy=Swapping, page_size=2, num_pages=16
    )
    each = SamplingParams(0, 20, ignore_eos=True)
    together = llm.generate(PROMPTS, each)
    assert any(output.preemptions for output in together)
    assert [*map(answer, together)] == [answer(llm.generate([prompt], each)[0]) for prompt in PROMPTS]
