"""Hydra's habits, in a project folder of the user's own."""

import json
import time
import warnings
from pathlib import Path

import pytest
import yaml

from diffulex import DiffulexWarning
from diffulex.bench.config import load_points
from diffulex.plugins import registry
from support.bench import summary
from support.gemma_oracle import build_gemma

TINY = ("eval.dataset_limit=1", "eval.max_tokens=2")
FILES = {
    "config": "defaults: [{model: mine}, {task: demo}, _self_]\nengine:\n  block_size: 16\n",
    "model/mine": "# @package _global_\nengine:\n  model_path: demo\n  page_size: 4\n",
    "strategy/wide": "defaults: [multi_bd]\nbuffer_size: 3\nblock_size: 4\n",
    "task/short": "eval:\n  dataset_name: demo\n  max_tokens: 7\n",
    "experiment/fast": "# @package _global_\ndefaults:\n  - override /strategy: wide\neval:\n  seed: 5\n",
    "experiment/plain": "",
}


@pytest.fixture
def conf(bench):
    for name, text in FILES.items():
        bench.write(f"conf/{name}.yaml", text)
    return lambda *words, **named: load_points(None, words, config_dir="conf", **named)


def test_the_users_groups_go_on_the_command_line_and_win_over_the_file(conf):
    (point,) = conf("strategy=wide", "task=short")
    assert point.engine == {"decoding_strategy": "multi_bd", "buffer_size": 3, "block_size": 4, "page_size": 4}
    assert (point.model, point.eval.max_tokens) == ("demo", 7)
    assert point.origins["engine.block_size"] == "conf/strategy/wide.yaml, line 3"
    assert point.origins["engine.decoding_strategy"] == "configs/strategy/multi_bd.yaml, line 3"
    assert point.origins["eval.max_tokens"] == "conf/task/short.yaml, line 3"


@pytest.mark.slow
def test_an_experiment_picks_groups_that_the_config_never_listed(conf):
    fast, plain = conf("+experiment=fast,plain", multirun=True)
    assert (fast.engine["buffer_size"], fast.eval.seed, fast.swept) == (3, 5, {"experiment": "fast"})
    assert fast.engine["block_size"] == 16  # as in Hydra, a group that a file picks lies below the config
    assert plain.engine == {"page_size": 4, "block_size": 16}
    (point,) = conf("experiment=fast", "strategy=block", config_name="demo")
    assert (point.engine, point.eval.seed) == ({"decoding_strategy": "block"}, 5)


@pytest.mark.slow
def test_a_group_keeps_its_place_among_the_defaults_unless_the_command_line_picks_one_of_ours(conf, bench):
    bench.write("conf/base.yaml", "engine: {buffer_size: 9, page_size: 9}")
    bench.write("conf/run.yaml", "defaults: [demo, base, {strategy: multi_bd}, {experiment: null}]\neval: {seed: 1}")
    (point,) = conf("experiment=fast", config_name="run")
    assert (point.engine["buffer_size"], point.engine["page_size"], point.eval.seed) == (3, 9, 1)
    assert conf("model=mine", config_name="run")[0].engine["page_size"] == 4


def test_a_group_that_is_left_open_must_be_picked(conf, bench):
    bench.write("conf/open.yaml", "defaults:\n- model: ???")
    assert "Give one as model=NAME" in bench.error("-cd", "conf", "-cn", "open")
    assert conf("model=demo", config_name="open")[0].model == "demo"


@pytest.mark.slow
def test_an_experiments_strategy_leaves_out_the_recipes_options_that_it_lacks(conf, bench):
    bench.write("conf/experiment/ar.yaml", "defaults: [{override /strategy: autoregressive}]\nengine: {page_size: 8}")
    with pytest.warns(DiffulexWarning, match="buffer_size.* is left out"):
        (point,) = conf("+experiment=ar", config_name="llada_instruct_gsm8k.yaml")
    assert (point.engine["decoding_strategy"], point.engine["page_size"]) == ("autoregressive", 8)


@pytest.mark.slow
def test_a_name_that_we_have_too_is_the_users_only_in_the_config_dir(conf, bench):
    bench.write("conf/task/gsm8k.yaml", "dataset_name: my_gsm8k")
    assert conf("task=gsm8k")[0].eval.dataset_name == "my_gsm8k"
    file = bench.write("conf/run.yaml", "format: 1\ndefaults: [demo]")
    with pytest.warns(DiffulexWarning, match="conf/task/gsm8k.yaml is not read"):
        (point,) = load_points(str(file), ["task=gsm8k", "model=mine"])
    assert (point.eval.dataset_name, point.engine) == ("gsm8k", {"page_size": 4})


def test_a_groups_file_may_be_saved_in_any_way_and_lie_on_the_search_path(conf, bench):
    (bench.folder / "more/task").mkdir(parents=True)
    (bench.folder / "more/task/7.yaml").write_text("# @package eval\r\ntemperature: 1e-1\r\n", encoding="utf-16")
    (point,) = conf("hydra.searchpath=[file://more]", "task=7")
    assert (point.eval.temperature, point.origins["eval.temperature"]) == (0.1, "more/task/7.yaml, line 2")


def test_a_reference_reaches_defaults_the_checkpoint_hydra_and_variables(conf, bench):
    bench.write("conf/named.yaml", "defaults: [demo]\nname: a\neval:\n  metric: ${name}-${.seed}")
    text = "${name} ${engine.decoding_strategy} ${engine.block_size} ${hydra:runtime.choices.task}"
    words = ("name=b", f"eval.system_instruction={text}", "engine.steps_per_block=${engine.block_size}")
    (point,) = conf(*words, config_name="named")
    size = point.engine["steps_per_block"]
    assert isinstance(size, int) and point.engine.keys() == {"steps_per_block"}
    assert (point.eval.metric, point.eval.system_instruction) == ("b-1234", f"b block {size} demo")
    assert "eval.seed" not in point.origins
    assert conf("eval.metric=${oc.select:eval.top_k,9}-${eval.seed}", config_name="demo")[0].eval.metric == "9-1234"


@pytest.mark.slow
def test_cfg_prints_a_config_that_means_the_same(conf, bench):
    words = ("+experiment=fast", r"eval.metric=\${x}")
    bench("--config-dir", "conf", "--config-name", "config", *words, "--cfg", "job")
    (again,), (point,) = load_points(str(bench.write("again.yaml", bench.out))), conf(*words)
    assert (again.model, again.engine, again.eval) == (point.model, point.engine, point.eval)
    bench("-m", "eval.seed=1,2", "-c", "job", "--resolve", "-p", "eval.seed")
    assert list(yaml.safe_load_all(bench.out)) == [1, 2]
    bench("--cfg", "hydra", "hydra.run.dir=here")
    assert yaml.safe_load(bench.out)["hydra"]["run"] == {"dir": "here"}


@pytest.mark.slow
def test_hydras_folders_hold_the_results(conf, bench, monkeypatch):
    monkeypatch.setattr("diffulex.bench.analysis.plot.draw", lambda *_: None)
    word = "hydra.run.dir=my (runs)/${now:%Y}/${eval.seed}"
    folder = bench(word, *TINY)
    assert folder == Path(f"my (runs)/{time.strftime('%Y')}/1234").absolute() and summary(folder)["samples"] == 1
    assert "Choose another hydra.run.dir" in bench.error(word, *TINY)
    assert bench("--config", folder).parent.name == "benchmark_results"
    text = """
        defaults: [demo]
        hydra:
          mode: MULTIRUN
          sweep: {dir: grid, subdir: "seed${eval.seed}/${hydra.job.num}"}
          sweeper:
            params:
              eval.seed: 1,2
    """
    bench.write("conf/grid.yaml", text)
    root = bench("-cd", "conf", "-cn", "grid", *TINY)
    assert root == bench.folder / "grid" and summary(root / "seed2/1")["seed"] == 2
    assert [each["folder"] for each in json.loads((root / "sweep.json").read_text())["points"]] == [
        "seed1/0",
        "seed2/1",
    ]
    assert conf("eval.output_dir=mine", config_name="grid")[0].placement.folder is None


@pytest.mark.slow
def test_a_glob_leaves_out_what_the_model_cannot_run(conf, bench):
    with pytest.warns(DiffulexWarning, match="leaves out diffusion_gemma, which cannot run demo: a self-conditioned"):
        points = conf("strategy=glob([*gemma,w*e,block])", "engine.buffer_size=1,2", multirun=True)
    assert [point.swept for point in points] == [
        {"strategy": "block"},
        *({"strategy": "wide", "engine.buffer_size": size} for size in (1, 2)),
    ]
    with warnings.catch_warnings(action="ignore"):
        everything = load_points(None, ["engine.decoding_strategy=glob(*)"], multirun=True)
    assert {"block", "d2f"} < {point.engine["decoding_strategy"] for point in everything} < {*registry.strategy_names()}
    assert "No strategy is left" in bench.error("-m", "strategy=glob(*gemma)")
    assert "cannot run demo" in bench.error("-m", "strategy=block,diffusion_gemma")


@pytest.mark.slow
def test_the_command_that_began_a_sweep_of_baselines_resumes_it(bench, monkeypatch):
    monkeypatch.setattr("diffulex.bench.analysis.plot.draw", lambda *_: None)
    words = ("-m", "engine.decoding_strategy=glob([block,multi_bd,*gemma])", *TINY)
    root = bench(*words, "engine.buffer_size=1,2")
    assert bench(*words, "engine.buffer_size=1,2", f"eval.resume={root}") == root
    assert "Can't resume" in bench.error(*words, "engine.buffer_size=1,2,3", f"eval.resume={root}")


def test_models_with_different_default_strategies_are_baselines_too(tmp_path):
    build_gemma(tmp_path)
    models = f"engine.model_path=demo,{tmp_path}"
    points = load_points(None, [models, "engine.accept_threshold=0.5,0.9"], multirun=True)
    assert [point.engine.get("accept_threshold") for point in points] == [0.5, 0.9, None]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("engine:\n  block_sise: 4", "bad.yaml, line 2: Unknown option 'block_sise'"),
        ("eval:\n  seed: ${eval.sed}", "bad.yaml, line 2: eval.seed: Interpolation key 'eval.sed' not found"),
        ("eval:\n  metric: ???", "bad.yaml, line 2: eval.metric: Missing mandatory value"),
        ("eval:\n  metric: ${", "bad.yaml, line 2: eval.metric: "),
        (
            "eval: {}\nblock_size: 4",
            "bad.yaml, line 2: Unknown section 'block_size'. Did you mean 'engine.block_size'?",
        ),
        ("\ndefaults: [{override /model: mien}]", "Unknown model 'mien'. Did you mean 'mine'?"),
        ("defaults: [nowhere]", "In 'experiment/bad': Could not load 'experiment/nowhere'"),
        ("defaults: [{/model: demo}]", "Multiple values for model"),
        ("hydra:\n  run:\n    dirr: x", "Key 'dirr' not in 'RunDir'"),
        ("engine: 3", "bad.yaml, line 1: engine must be a mapping"),
        ("a: 1\n  b: 2", "bad.yaml, line 2: not valid YAML"),
    ],
)
def test_an_error_names_the_users_file_and_key(conf, bench, text, message):
    bench.write("conf/experiment/bad.yaml", text)
    said = bench.error("--config-dir", "conf", "+experiment=bad")
    assert (
        message.replace("bad.yaml", "conf/experiment/bad.yaml") in said
        and "_diffulex" not in said
        and "configs/" not in said
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-cd conf +experiment=fats", "Unknown experiment 'fats'. Did you mean 'fast'?"),
        ("-cd conf -cn confg", "Unknown config 'confg'. Did you mean 'config'?"),
        ("-cd cnof", "--config-dir is cnof, which is not a folder."),
        ("+experiment=fast", "Unknown key 'experiment'. A group of your own needs --config-dir."),
        ("eval.metric=${eval.sed}", "eval.metric: Interpolation key 'eval.sed' not found."),
        ("hydra.run.dirr=x", "hydra.run.dirr: "),
        ("hydra/launcher=basik", "Unknown hydra/launcher 'basik'. Did you mean 'basic'?"),
        ("-m eval.seed=1,2 hydra.sweep.subdir=x", "hydra.sweep.subdir is 'x' for two points."),
    ],
)
def test_an_error_on_the_command_line_names_no_file(conf, bench, words, message):
    assert bench.error(*words.split(), *TINY).startswith(f"error: {message}")
