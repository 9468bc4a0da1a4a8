"""The Python interface, and what it says to bad input."""

import shutil
import threading
import warnings

import pytest

from diffulex import Diffulex, DiffulexWarning, SamplingParams, UsageError
from diffulex.plugins import registry
from support import EOS, answer, checkpoint, drain, engine_of, load, script

GREEDY = SamplingParams(0, 12)


@pytest.fixture(scope="module")
def llm():
    return load("sdar", max_model_len=64)


def test_strings_and_ids_in_prompt_order(llm):
    texts = ["a much longer prompt than the next", "hi"]
    outputs = llm.generate(texts, [SamplingParams(0, 20), SamplingParams(0, 3)])
    from_ids = llm.generate(
        [llm.tokenizer.encode(text) for text in texts], [SamplingParams(0, 20), SamplingParams(0, 3)]
    )
    assert [answer(output) for output in outputs] == [answer(output) for output in from_ids]
    assert len(outputs) == 2 and len(outputs[1].token_ids) == 3
    assert outputs[0].text == llm.tokenizer.decode(outputs[0].token_ids)
    assert answer(llm.generate("hi", SamplingParams(0, 3))[0]) == answer(outputs[1])
    assert llm.generate([]) == []


def test_chat_uses_the_template(llm):
    messages = [{"role": "user", "content": "hi"}]
    expected = answer(llm.generate(["<|bos|>user\nhi<|eos|>\n<|bos|>assistant\n"], GREEDY)[0])
    assert answer(llm.chat(messages, GREEDY)[0]) == expected
    assert [answer(output) for output in llm.chat([messages, messages], GREEDY)] == [expected] * 2
    in_parts = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    assert answer(llm.chat(in_parts, GREEDY)[0]) == expected
    for name in ("chat_template", "tokenize", "messages", "eos_token"):
        with pytest.raises(UsageError, match=f"cannot set {name}"):
            llm.chat(messages, GREEDY, chat_template_kwargs={name: "x"})


def test_seeds(llm):
    def tokens(**settings):
        return llm.generate(["hi"], SamplingParams(3.0, 24, ignore_eos=True, **settings))[0].token_ids

    assert tokens(seed=1) == tokens(seed=1) == tokens(seed=1, trace=True)
    changed = [tokens(seed=1), tokens(seed=-1), tokens(), tokens(), tokens(seed=1, top_k=2), tokens(seed=1, top_p=0.3)]
    assert len(set(map(tuple, changed))) == len(changed)


def test_under_ignore_eos_it_is_an_ordinary_token():
    output = script(load("sdar"), lambda _: {EOS: 0.99}).generate([[1]], SamplingParams(0, 5, ignore_eos=True))[0]
    assert (output.token_ids, output.text, output.finish_reason) == ([EOS] * 5, "<|eos|>" * 5, "length")


def test_threads_share_batches_and_get_their_own_answers():
    llm, its = load("sdar"), SamplingParams(0, 60, ignore_eos=True)
    expected = [answer(llm.generate([[index]], its)[0]) for index in range(4)]
    serial_steps, got, start = llm.stats().steps, {}, threading.Barrier(4)

    def work(index):
        start.wait()
        got[index] = answer(llm.generate([[index]], its)[0])

    threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [got[index] for index in range(4)] == expected
    assert llm.stats().steps - serial_steps < serial_steps


def test_generate_does_not_swallow_the_ending_of_an_added_request(llm):
    req_id = llm.add_request("hi", SamplingParams(0, 1))
    llm.generate(["hello"], GREEDY)
    assert not llm.is_finished()
    assert [output.req_id for output in drain(llm)] == [req_id]
    assert llm.step() == ([], False)


def test_without_stream_only_the_ending_is_given(llm):
    llm.add_request("hi", GREEDY, stream=False)
    assert llm.step()[0] == []
    assert len(drain(llm)) == 1


def test_an_interrupted_generate_leaves_nothing_queued():
    def interrupt(row):
        raise KeyboardInterrupt

    llm = script(load("sdar"), interrupt)
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["a", "b"], GREEDY)
    assert llm.is_finished() and llm.stats().pages_in_use == 0 and llm.step() == ([], False)


def test_the_progress_bar(llm, capsys):
    llm.generate(["a", "b"], GREEDY)
    assert capsys.readouterr().err == ""
    llm.generate(["a", "b"], GREEDY, use_tqdm=True)
    assert "2/2" in capsys.readouterr().err


def test_stats_and_metrics():
    llm = script(load("sdar"), lambda _: {7: 0.99})
    outputs = llm.generate([[1] * 4] * 2, [SamplingParams(0, 8), SamplingParams(0, 2)])
    stats = llm.stats()
    assert (stats.finished, stats.steps, stats.nfe, stats.tokens, stats.positions_computed) == (2, 2, 3, 10, 24)
    assert outputs.tpf == 10 / 3 and outputs.tokens_per_second == 10 / outputs.seconds


def test_exit():
    with load("sdar") as llm:
        llm.add_request("hi")
    llm.exit()
    assert llm.is_finished()
    with pytest.raises(UsageError, match="has exited"):
        llm.generate(["hi"])


def test_reconfigure_keeps_the_weights_when_it_can():
    llm = load("sdar", page_size=4)
    runner = engine_of(llm).runner
    llm.generate(["hello there"], GREEDY)
    llm.reconfigure(device="cpu", dtype="float32", block_size=8, num_pages=9)
    assert engine_of(llm).runner is runner and (llm.stats().pages_idle, llm.stats().num_pages) == (0, 9)
    assert answer(llm.generate(["hi"], GREEDY)[0]) == answer(load("sdar", block_size=8).generate(["hi"], GREEDY)[0])
    llm.reconfigure(device="cpu", dtype="bfloat16", num_pages=9)
    assert engine_of(llm).runner is not runner
    llm.add_request("hi", GREEDY)
    with pytest.raises(UsageError, match="1 requests are open"):
        llm.reconfigure()


@pytest.mark.parametrize(
    ("prompts", "params", "message"),
    [
        (["ok", ""], GREEDY, "Prompt 1: The prompt is empty"),
        (["ok", []], GREEDY, "empty"),
        (["ok", [1] * 64], GREEDY, "too long: its 64 tokens .* max_model_len 64"),
        (["ok", "ok"], [GREEDY], "2 prompts but 1 SamplingParams"),
        (["ok", [1, 320]], GREEDY, "320, which is not a token id"),
        (["ok", [1.5]], GREEDY, "not a token id"),
        ([1, 2], GREEDY, "must be a string or a list of token ids, not int"),
        (None, GREEDY, "prompts must be a list"),
        (["\ud800"], GREEDY, "not valid Unicode"),
        (["ok"], {"temperature": 0}, "Expected SamplingParams"),
        (["ok"], SamplingParams(decoding_strategy="blok"), "Did you mean 'block'"),
        (["ok"], SamplingParams(decoding_options={"blocksize": 4}), "Did you mean 'block_size'"),
        (["ok"], SamplingParams(decoding_options={"block_size": 0}), "from 1 to 1024"),
    ],
)
def test_a_bad_request_leaves_nothing_queued(llm, prompts, params, message):
    with pytest.raises(UsageError, match=message):
        llm.generate(prompts, params)
    assert llm.is_finished() and llm.stats().waiting == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"temperature": -1}, "temperature must be a number of at least 0, not -1"),
        ({"temperature": float("nan")}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 1.5}, "whole number"),
        ({"max_tokens": True}, "whole number"),
        ({"max_nfe": 0}, "max_nfe"),
        ({"top_p": 1.5}, "from 0 to 1"),
        ({"stop": [""]}, "non-empty"),
        ({"stop": 3}, "stop"),
        ({"ignore_eos": "maybe"}, "true or false"),
        ({"decoding_options": "a=1"}, "mapping"),
    ],
)
def test_bad_sampling_params(settings, message):
    with pytest.raises(UsageError, match=message):
        SamplingParams(**settings)


def test_values_may_be_spelled_as_strings():
    settings = load(
        "sdar", block_size="8", accept_threshold="None", page_size="1e1", enforce_eager="true"
    ).config.settings()
    assert settings["block_size"] == (8, "given") and settings["accept_threshold"] == (None, "given")
    assert settings["page_size"][0] == 10 and settings["enforce_eager"][0] is True
    assert settings["decoding_strategy"] == ("block", "checkpoint") and settings["score"] == ("confidence", "default")
    assert SamplingParams(seed=str(2**63 + 1)).seed == 2**63 + 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_num_req": 2}, "Unknown option 'max_num_req'. Did you mean 'max_num_reqs'"),
        ({"buffer_size": 2}, "does not apply to the strategy block.* belongs to d2f, lopa, multi_bd"),
        ({"use_lora": True}, "Unknown option 'use_lora'. .*from_original.*the original Diffulex's"),
        ({"dtype": "fp8"}, "one of 'float32'"),
        ({"device": "gpu"}, "cpu, cuda, cuda:N or mps"),
        ({"device": "cuda:99"}, "CUDA devices"),
        (
            {"decoding_strategy": "autoregressive"},
            "predicts the next position. Valid choices: adablock, bd3lm, block, d2_cache, d2f",
        ),
        ({"decoding_strategy": "diffusion_gemma"}, "need each other"),
        ({"decoding_strategy": "missing.py:X"}, "Cannot read the file"),
        ({"decoding_strategy": dict}, "not a subclass"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(UsageError, match=message):
        load("sdar", **options)


def test_a_missing_or_truncated_checkpoint(tmp_path):
    with pytest.raises(UsageError, match="nowhere"):
        Diffulex(tmp_path / "nowhere")
    weights = shutil.copytree(checkpoint("sdar"), tmp_path / "cut") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(UsageError, match=r"model\.safetensors"):
        Diffulex(weights.parent)


def test_an_untrained_pair_gets_one_warning():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        llm = Diffulex(checkpoint("llada"), decoding_strategy="d2f", num_pages=8)
        for name in ("d2f", "block", "block", "semi_ar"):
            llm.generate(["hi"], SamplingParams(0, 1, decoding_strategy=name))
    messages = [str(warning.message) for warning in caught if warning.category is DiffulexWarning]
    assert len(messages) == 2 and "strategy d2f" in messages[0] and "strategy block" in messages[1]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*not trained for")
@pytest.mark.parametrize("model", ["sdar", "sdar-moe", "fast-dllm-v2", "a2d-qwen3", "llada", "dream", "llada2"])
def test_every_pair_runs_or_is_refused_with_the_valid_choices(model):
    llm, shifted = load(model), model in ("fast-dllm-v2", "dream")
    predict_the_next = ("autoregressive", "fast_dllm_v2", "seeded_block", "self_speculation")
    for name in registry.strategy_names():
        small = {} if name in ("autoregressive", "timestep", "diffusion_gemma", "wedlm") else {"block_size": 8}
        its = SamplingParams(0, 20, ignore_eos=True, decoding_strategy=name, decoding_options=small)
        if name == "diffusion_gemma" or (name in predict_the_next and not shifted):
            with pytest.raises(UsageError, match=r"Valid choices: .*multi_bd"):
                llm.generate(["hi"], its)
        else:
            assert len(llm.generate(["hi"], its)[0].token_ids) == 20


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_starts_as_float32_does(dtype):
    its = SamplingParams(0, 8, trace=True, decoding_options={"accept_threshold": 0})
    half, full = (load("sdar", dtype=each).generate([[5, 6, 7, 8]], its)[0] for each in (dtype, "float32"))
    surest = max(full.trace[:4], key=lambda write: write.confidence)
    assert half.token_ids[surest.offset] == surest.token
