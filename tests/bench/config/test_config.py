import json
import re

import pytest

from diffulex import DiffulexWarning, UsageError
from diffulex.bench.config import load_points
from diffulex.bench.config.baselines import engine_settings
from diffulex.bench.config.files import CONFIGS, read_config
from diffulex.plugins import registry

CLEAN = """\
format: 1
engine:
  model_path: demo
  accept_threshold: 0.1
  block_size: 8
eval:
  dataset_name: demo
  dataset_limit: 2
  apply_chat_template: true
"""
AS_JSON = {
    "format": 1,
    "engine": {"model_path": "demo", "accept_threshold": 0.1, "block_size": 8},
    "eval": {"dataset_name": "demo", "dataset_limit": 2, "apply_chat_template": True},
}


def table(text):
    """The rows of a dry run, as key: (value, origin)."""
    rows = (re.split(r"\s{3,}", line.strip()) for line in text.splitlines())
    return {row[0]: tuple(row[1:]) for row in rows if len(row) == 3}


def test_a_dry_run_gives_each_setting_its_origin_and_loads_no_weights(bench, monkeypatch):
    monkeypatch.setattr("diffulex.api.start_backend", None)
    file = bench.write("my.yaml", "format: 1\ndefaults: [demo]\nengine:\n  accept_threshold: 5e-1\n")
    assert bench("--config", file, "--dry-run", "engine.steps_per_block=2", "--max-tokens", "9") is None
    rows = table(bench.out)
    assert rows["engine.model_path"] == ("demo", "configs/model/demo.yaml, line 3")
    assert rows["engine.accept_threshold"] == ("0.5", f"{file}, line 4")
    assert rows["engine.steps_per_block"] == ("2", "command line")
    assert rows["engine.decoding_strategy"] == ("block", "checkpoint")
    assert rows["engine.mask_token_id"][1] == "config.json"
    assert rows["engine.page_size"][1] == "default"
    assert rows["eval.max_tokens"] == ("9", "command line")
    assert rows["eval.num_fewshot"] == ("0", "task")
    assert not (bench.folder / "benchmark_results").exists()


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n\r\n").encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("0.1", "1e-1").encode(),
        re.sub(r": (\S+)", r': "\1"', CLEAN).encode(),
        f"---\n# a comment\n{CLEAN}".encode(),
        json.dumps(AS_JSON, indent="\t").encode(),
        b"\xef\xbb\xbf" + json.dumps(AS_JSON).replace("0.1", "1e-1").encode(),
    ],
    ids=["bom", "crlf", "utf16", "exponent", "quoted", "comment", "json-tabs", "json-bom"],
)
def test_a_file_means_the_same_however_it_was_saved(bench, content):
    def values(data):
        (bench.folder / "config").write_bytes(data)
        (point,) = load_points("config")
        return point.model, engine_settings(point.model, point.engine, point.origins), point.eval

    assert values(content) == values(CLEAN.encode())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("accept_threshold", "accept_treshold", "line 4: Unknown option 'accept_treshold'. Did you mean 'accept_thr"),
        ("dataset_limit", "dataset_limt", "line 8: Unknown eval option 'dataset_limt'. Did you mean 'dataset_limit'?"),
        ("eval:", "evals:", "line 6: Unknown section 'evals'. Did you mean 'eval'?"),
        ("0.1", "0,1", "line 4: accept_threshold must be a number from 0 to 1, not '0,1'"),
        ("limit: 2", "limit: 0", "line 8: dataset_limit must be a whole number of at least 1"),
        ("  block_size", "\tblock_size", "line 5: not valid YAML"),
        ("block_size: 8", "accept_threshold: 0.9", "line 5: engine.accept_threshold is set on line 4 already"),
        ("block_size", "buffer_size", "line 5: The option 'buffer_size' does not apply"),
        ("format: 1", "format: 2", "line 1: format is 2, and this version of Diffulex reads 1"),
    ],
)
def test_a_mistake_in_a_file_is_reported_with_its_line(bench, old, new, message):
    file = bench.write("my.yaml", CLEAN.replace(old, new))
    assert f"{file}, {message}" in bench.error("--config", file)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["engine.accept_treshold=0.5"], "Did you mean 'accept_threshold'?"),
        (["eval.max_token=5"], "Did you mean 'max_tokens'?"),
        (["block_size=4"], "Did you mean 'engine.block_size'?"),
        (["task=gsm8"], "Did you mean 'gsm8k'?"),
        (["engine.decoding_strategy=multibd"], "Did you mean 'multi_bd'?"),
        (["--config", "dem"], "Did you mean 'demo'?"),
        (["--config", "nowhere/my.yaml"], "nowhere/my.yaml doesn't exist"),
        (["--dryrun"], "Did you mean '--dry-run'?"),
        (["demo"], "Expected key=value"),
        (["engine.block_size=4,8"], "Add -m"),
        (["engine.block_size=[4"], "Can't read 'engine.block_size=[4'"),
        (["eval.metric=strict"], "Did you mean 'strict-match'?"),
        (["~engine.block_size"], "which is not set"),
        (["-m", "engine.block_size=4,0"], "block_size must be"),
    ],
)
def test_a_mistake_on_the_command_line_runs_nothing(bench, words, message):
    assert message in bench.error(*words)
    assert not (bench.folder / "benchmark_results").exists()


def test_the_command_line_wins_over_the_file_and_the_file_over_its_defaults(bench):
    bench.write("base.yaml", "engine: {block_size: 4, page_size: 4}\n")
    text = "format: 1\ndefaults: [demo, base]\nengine: {block_size: 8}\neval: {dataset_name: mine, seed: 1}\n"
    (point,) = load_points(str(bench.write("my.yaml", text)), ["task=gsm8k_cot", "+eval.seed=2"])
    assert (point.model, point.engine) == ("demo", {"block_size": 8, "page_size": 4})
    assert (point.eval.dataset_name, point.eval.seed) == ("gsm8k_cot", 2)
    assert point.origins["engine.page_size"] == f"{bench.folder / 'base.yaml'}, line 1"


@pytest.mark.slow
def test_another_strategy_leaves_out_the_files_options_that_it_lacks_but_not_the_command_lines(bench):
    file = bench.write("my.yaml", "format: 1\ndefaults: [demo, {strategy: multi_bd}]\nengine: {buffer_size: 2}\n")
    for word in ("strategy=block", "engine.decoding_strategy=block"):
        with pytest.warns(DiffulexWarning, match="buffer_size is left out"):
            [point] = load_points(str(file), [word])
            assert (point.model, point.engine) == ("demo", {"decoding_strategy": "block"})
    assert "does not apply" in bench.error("--config", file, "strategy=block", "engine.buffer_size=2")


@pytest.mark.parametrize("text", ["2024", "my runs (v2)/é", "a=b,c", "true"])
def test_paths_and_prompts_are_taken_as_typed(text):
    (point,) = load_points(None, [f"eval.output_dir={text}", f"eval.system_instruction={text}"])
    assert point.eval.output_dir == point.eval.system_instruction == text


def test_an_emoji_survives_json(bench):
    file = bench.write("my.json", json.dumps(AS_JSON | {"eval": {"system_instruction": "\U0001f600"}}))
    assert load_points(str(file))[0].eval.system_instruction == "\U0001f600"


def test_a_sweep_is_the_product_of_its_axes():
    points = load_points(None, ["engine.block_size=range(4,9,4)", "task=demo,gsm8k", "eval.seed=3"], multirun=True)
    assert [(p.engine["block_size"], p.eval.dataset_name, p.eval.seed) for p in points] == [
        (size, task, 3) for size in (4, 8) for task in ("demo", "gsm8k")
    ]
    assert points[1].swept == {"engine.block_size": 4, "task": "gsm8k"}
    with pytest.raises(UsageError, match="can't be swept"):
        load_points(None, ["eval.save_results=true,false"], multirun=True)


def test_every_strategy_has_its_group():
    for name in registry.strategy_names():
        assert read_config(CONFIGS / "strategy" / f"{name}.yaml")[0] == {"engine": {"decoding_strategy": name}}
