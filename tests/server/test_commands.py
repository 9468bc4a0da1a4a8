"""The ways to say what to serve: a recipe, our flags, and the original Diffulex's."""

import json
import shutil

import pytest

from diffulex import SamplingParams, cli
from support import adapter, checkpoint, decode_file, load
from support.server import events


def own_strategy(server):
    strategy = server.http.get("/playground/options").json()["strategies"][0]
    return strategy["label"], {option["name"]: option["default"] for option in strategy["options"]}


@pytest.mark.slow
def test_config_serves_a_recipe_and_flags_win(start, tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(
        f"format: 1\nengine:\n  model_path: {checkpoint('sdar')}\n  device: cpu\n  decoding_strategy: multi_bd\n"
        "  block_size: 8\n  accept_threshold: 0.9\neval:\n  dataset_name: demo\n"
    )
    flags = ["--config", recipe, "--accept-threshold", 0.3]
    server = start(*flags, command=["-m", "diffulex.server"]).ready()
    with load("sdar", decoding_strategy="multi_bd", block_size=8, accept_threshold=0.3) as llm:
        (expected,) = llm.generate("Tom has", SamplingParams(0, 32))
    reply = server.post("/generate", prompt="Tom has", temperature=0, max_tokens=32).json()
    assert (reply["token_ids"], reply["nfe"]) == (expected.token_ids, expected.nfe)
    mixed = start(*flags, "--attn-impl", "triton")
    assert (mixed.exit_status(), "attn_impl" in mixed.log()) == (2, True)


@pytest.mark.slow
def test_the_configs_sampling_settings_as_defaults(start, tmp_path, llm):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(
        f"format: 1\nengine:\n  model_path: {checkpoint('sdar')}\n  device: cpu\neval:\n  dataset_name: demo\n"
        "  temperature: 0.5\n  top_k: 3\n  max_tokens: 9\n  ignore_eos: true\n  chat_template_kwargs: {mood: glad}\n"
    )
    server = start("--config", recipe, "--sampling-from-config", "--trust-request-chat-template").ready()
    assert "ignores chat_template_kwargs.mood" in server.log()
    defaults = {"temperature": 0.5, "top_k": 3, "max_tokens": 9, "ignore_eos": True, "seed": 1}
    for asked in ({}, {"temperature": 2, "top_k": 0, "max_tokens": 12}):
        (expected,) = llm.generate("Tom has", SamplingParams(**defaults | asked))
        assert server.post("/generate", prompt="Tom has", seed=1, **asked).json()["token_ids"] == expected.token_ids
    messages = [{"role": "user", "content": "Hi"}]
    answer = server.post("/v1/chat/completions", messages=messages, seed=1, temperature=None).json()
    assert answer["choices"][0]["message"]["content"] == llm.chat(messages, SamplingParams(**defaults))[0].text
    for variables, text in [({}, "glad Hi"), ({"mood": "sad"}, "sad Hi")]:
        asked = {"chat_template": "{{ mood }} {{ messages[0].content }}", "chat_template_kwargs": variables}
        assert server.post("/tokenize", messages=messages, **asked).json()["tokens"] == llm.tokenizer.encode(text)
    fields = server.http.get("/openapi.json").json()["components"]["schemas"]["CompletionRequest"]["properties"]
    assert (fields["temperature"]["default"], "default" in fields["seed"]) == (0.5, False)


@pytest.mark.slow
def test_a_config_without_a_temperature_is_greedy_and_only_with_the_flag(start, capsys):
    def default(*flags):
        schemas = start("--config", "demo", *flags).ready().http.get("/openapi.json").json()["components"]["schemas"]
        return schemas["ChatCompletionRequest"]["properties"]["temperature"]["default"]

    assert (default(), default("--sampling-from-config")) == (1, 0)
    assert cli.main(["serve", "demo", "--sampling-from-config"]) == 2
    assert "needs --config" in capsys.readouterr().err


def with_generation_config(tmp_path, **values):
    folder = shutil.copytree(checkpoint("sdar"), tmp_path / "sdar")
    (folder / "generation_config.json").write_text(json.dumps(values))
    return folder


def test_the_checkpoints_sampling_settings_apply_on_every_route(start, tmp_path, llm):
    folder = with_generation_config(tmp_path, temperature=3.0, top_k=3, top_p=0.9, max_new_tokens=9, min_p=0.1)
    server, messages = start(folder, "--device", "cpu").ready(), [{"role": "user", "content": "Hi"}]
    assert "temperature=3.0, top_k=3, top_p=0.9, max_tokens=9, from generation_config.json" in server.log()
    assert "sets min_p, which this server does not apply" in server.log()
    for asked in ({}, {"top_k": 0, "top_p": 1}, {"temperature": 0, "max_tokens": 12}):
        params = SamplingParams(**{"temperature": 3, "top_k": 3, "top_p": 0.9, "max_tokens": 9, "seed": 1} | asked)
        text, reply = llm.generate("Tom has", params)[0].text, llm.chat(messages, params)[0].text
        assert server.post("/generate", prompt="Tom has", seed=1, **asked).json()["text"] == text
        assert server.post("/v1/completions", prompt="Tom has", seed=1, **asked).json()["choices"][0]["text"] == text
        frames = events(server.post("/playground/run", prompt="Tom has", seed=1, **asked))
        assert "".join("".join(frame["settled"]) + frame["rest"] for frame in frames) == text
        for mode in (None, "denoise"):
            answer = server.post("/v1/chat/completions", messages=messages, seed=1, stream_mode=mode, **asked).json()
            assert answer["choices"][0]["message"]["content"] == reply
    controls = server.http.get("/playground/options").json()["sampling"]
    assert [each["default"] for each in controls[:2]] == [9, 3.0]


def test_a_faulty_generation_config_is_named_and_can_be_left_out(start, tmp_path):
    flags = [with_generation_config(tmp_path, top_p=7), "--device", "cpu"]
    server = start(*flags)
    assert server.exit_status() == 2 and "generation_config.json: top_p must be" in server.log()
    for more in (["--generation-config", "none"], ["--config", "demo", "--sampling-from-config"]):
        assert "top_p" not in start("--model", *flags, *more).ready().log()


@pytest.mark.slow
def test_the_originals_command_keeps_its_meaning(start):
    flags = [
        "--model",
        checkpoint("fast-dllm-v2"),
        "--model-name",
        "fast_dllm_v2",
        "--decoding-strategy",
        "fast_dllm_v2",
    ]
    flags += ["--block-size", 8, "--buffer-size", 2, "--disable-prefix-caching", "--device", "cpu"]
    server = start(*flags, command=["-m", "diffulex.server.launch"]).ready()
    _, options = own_strategy(server)
    assert (options["block_size"], options["sub_block_size"]) == (16, 8)
    for _ in range(2):
        assert server.post("/generate", prompt=[7] * 100, max_tokens=1).status_code == 200
    assert server.metrics()["cached_tokens_total"] == 0


ORIGINAL_FLAGS = """
--host 127.0.0.1 --log-level info --model-name dream --decoding-strategy d2f --sampling-mode naive --mask-token-id 319
--block-size 32 --buffer-size 4 --add-block-threshold 0.1 --semi-complete-threshold 0.9 --accept-threshold 0.9
--remask-threshold 0.4 --token-stability-threshold 0.0 --use-lora --pre-merge-lora
--tensor-parallel-size 2 --data-parallel-size 1 --device-ids 0,1 --page-size 32 --max-num-batched-tokens 4096
--max-num-reqs 24 --max-model-len 1024 --gpu-memory-utilization 0.5 --enforce-eager --disable-prefix-caching
--zmq-command-addr unused --zmq-event-addr unused --master-addr unused --master-port 0 --distributed-timeout-seconds 9
--attn-impl triton --kv-cache-layout unified --moe-gemm-impl triton --moe-dispatcher-backend standard --deepep-mode auto
--deepep-num-max-dispatch-tokens-per-rank 256 --prefill-cudagraph-max-len 0 --torch-compile-mode default
--auto-max-nfe-warmup-steps 8 --auto-max-nfe-tpf-floor 1.0 --disable-prefill-cudagraph --disable-full-static-runner
--disable-torch-compile --enable-cudagraph-torch-compile
"""


@pytest.mark.slow
def test_every_flag_of_the_original_is_taken(start):
    file = decode_file("d2f.dream")
    files = ["--model", checkpoint("dream"), "--lora-path", adapter(file["adapter"]), "--device", "cpu"]
    server = start(*files, *ORIGINAL_FLAGS.split()).ready()
    case = file["cases"][0]
    asked = {"prompt": case["prompt_ids"], "max_tokens": case["max_tokens"], "decoding_options": case["options"]}
    assert server.post("/generate", temperature=0, **asked).json()["token_ids"] == case["output_ids"]
    (ignored,) = [line for line in server.log().splitlines() if "no effect" in line]
    assert all(name in ignored for name in ("attn_impl", "zmq_event_addr", "enable_torch_compile"))
    assert "tensor_parallel_size 2 is lowered" in server.log()
