import itertools
import json
import random
import shutil

import pytest
import torch

from diffulex import Diffulex
from diffulex.bench import store
from diffulex.bench.runs import provenance
from diffulex.config import resolve_config
from support import ROOT, adapter, checkpoint
from support.bench import DEMO_DATA, lines, samples, summary, untimed
from support.models import edit_tensors

SAMPLED = ("eval.dataset_limit=6", "eval.temperature=1.5", "eval.max_tokens=20", "engine.max_num_reqs=2")
FIGURES = ("samples", "accuracy", "tpf", "tokens", "nfe", "finish_reasons", "tasks", "settings", "origins")


def interrupt_after(monkeypatch, count):
    written = []

    def append_line(path, record, real=store.append_line):
        if len(written) == count:
            monkeypatch.setattr(store, "append_line", real)
            raise KeyboardInterrupt
        real(path, record)
        written.append(record)

    monkeypatch.setattr(store, "append_line", append_line)


def writes_in(folder):
    """Confidences are left out, since their last digits depend on the batch."""
    traces = lines(folder / "traces.jsonl")
    return [(t["index"], [(w["step"], w["offset"], w["token"]) for w in t["writes"]]) for t in traces]


@pytest.mark.slow
def test_files_cut_at_any_byte_are_completed_with_the_same_answers(bench):
    whole = bench(*SAMPLED, "eval.trace=true")
    # In the order of writing: each sample's trace, then the sample.
    files = [(whole / name).read_bytes().splitlines(keepends=True) for name in ("traces.jsonl", "samples.jsonl")]
    writes = [write for pair in zip(*files, strict=True) for write in zip(("traces", "samples"), pair, strict=True)]
    total, rng = sum(len(line) for _, line in writes), random.Random(0)
    for cut in [0, len(writes[0][1]), total - 1, total, *(rng.randrange(total) for _ in range(4))]:
        folder = bench.folder / f"cut_{cut}"
        shutil.copytree(whole, folder, ignore=shutil.ignore_patterns("*.jsonl", "summary.json"))
        left = cut
        for name, line in writes:
            if left > 0:
                with (folder / f"{name}.jsonl").open("ab") as file:
                    file.write(line[:left])
            left -= len(line)
        assert bench(f"eval.resume={folder}") == folder
        assert untimed(samples(folder)) == untimed(samples(whole))
        assert writes_in(folder) == writes_in(whole)
        assert all(summary(folder)[key] == summary(whole)[key] for key in FIGURES)


@pytest.mark.slow
def test_an_interrupted_run_keeps_what_finished_and_runs_only_the_rest(bench, monkeypatch):
    whole = bench(*SAMPLED, "eval.output_dir=whole")
    interrupt_after(monkeypatch, 4)
    bench(*SAMPLED, status=130)
    (folder,) = (bench.folder / "benchmark_results").iterdir()
    assert f"eval.resume=benchmark_results/{folder.name}" in bench.err
    kept = samples(folder)
    assert len(kept) == 4 and not (folder / "summary.json").exists()
    bench.command("compare", whole, folder, status=2)
    assert "is unfinished" in bench.err
    bench(*SAMPLED, f"eval.resume={folder}")
    assert all(sample in samples(folder) for sample in kept)
    assert untimed(samples(folder)) == untimed(samples(whole))
    assert summary(folder)["resumes"] == 1 and summary(folder)["seconds"] > kept[-1]["elapsed"]
    monkeypatch.setattr(Diffulex, "__init__", None)
    before = summary(folder)
    assert summary(bench(f"eval.resume={folder}")) == before


@pytest.mark.slow
def test_changed_settings_data_or_weights_are_refused_and_nothing_is_touched(bench):
    rows = lines(DEMO_DATA / "test.jsonl")
    model = shutil.copytree(ROOT / "diffulex" / "demo", bench.folder / "model")
    bench.data("data/test.jsonl", rows[:2])
    bench.data("data/train.jsonl", rows[2:3])
    folder = bench("--model", "model", "eval.dataset_data_files=data", "eval.num_fewshot=1", "eval.max_tokens=4")
    before, resume = {path: path.read_bytes() for path in folder.iterdir()}, f"eval.resume={folder}"
    assert "engine.accept_threshold was 0.9, and is now 0.5" in bench.error(resume, "engine.accept_threshold=0.5")
    assert "eval.seed was 1234, and is now 1" in bench.error(resume, "eval.seed=1")
    assert "eval.max_tokens was 4, and is now 256" in bench.error(resume, "--config", "demo")
    bench.data("data/train.jsonl", rows[3:4])
    assert "a change in the prompts" in bench.error(resume)
    bench.data("data/test.jsonl", [rows[0], rows[1] | {"answer": "#### 0"}])
    assert "a change in the data" in bench.error(resume)
    edit_tensors(model / "model.safetensors", {"model.norm.weight": torch.zeros(128)})
    assert "a change in the model's files" in bench.error(resume)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_run_is_resumed_by_one_process_and_never_over_a_damaged_line(bench):
    folder = bench("eval.dataset_limit=2", "eval.max_tokens=4")
    with store.locked(folder):
        assert "Another process" in bench.error(f"eval.resume={folder}")
    assert f"Did you mean {folder}?" in bench.error(f"eval.resume={folder.parent}")
    (folder / "samples.jsonl").write_text("{\n" + (folder / "samples.jsonl").read_text())
    assert "samples.jsonl, line 1: not valid JSON" in bench.error(f"eval.resume={folder}")


def without(key):
    return lambda data: data.replace(f'"{key}"'.encode(), b'"other"')


@pytest.mark.slow
def test_a_damaged_file_gets_one_line_that_names_it(bench):
    whole = bench("eval.dataset_limit=2", "eval.max_tokens=4", "eval.trace=true")
    folder, resume = bench.folder / "damaged", ("bench", "eval.resume=damaged")
    kinds = [lambda data: b"\xff\x81" + data, lambda data: b"[]\n", lambda data: data[:40] + b"\n"]
    for name, commands, own in (
        ("run.json", [resume], [without("origins"), lambda data: data.replace(b'"resumes": 0', b'"resumes": "0"')]),
        ("config.yaml", [resume], [lambda data: data[: data.index(b"  dataset_limit")]]),
        ("summary.json", [("report", folder), ("bench", "--rescore", folder)], [without("tasks"), without("name")]),
        ("samples.jsonl", [resume, ("compare", whole, folder)], [without("nfe"), without("token_ids")]),
        ("traces.jsonl", [("bench", "--explain", folder)], [without("writes")]),
        ("sweep.json", [resume], [lambda data: b'{"format": 1, "points": [{"folder": 1}]}']),
        ("launcher.json", [resume], [lambda data: b'{"format": 1, "launcher": 1}']),
    ):
        for damage, command in itertools.product([*kinds, *own], commands):
            shutil.rmtree(folder, ignore_errors=True)
            path = shutil.copytree(whole, folder) / name
            path.write_bytes(damaged := damage(path.read_bytes() if path.exists() else b""))
            bench.command(*command, status=2)
            assert name in bench.err and bench.err.count("\n") == 1 and path.read_bytes() == damaged


def test_a_sample_that_lost_a_repeat_is_named(bench):
    folder = bench("eval.dataset_limit=2", "eval.max_tokens=4", "eval.repeats=2", "eval.temperature=1")
    assert "eval.repeats was 2, and is now 3" in bench.error("--rescore", folder, "eval.repeats=3")
    first, second = samples(folder)
    store.write_lines(folder / "samples.jsonl", [first | {"repeats": first["repeats"][:1], "majority": 0}, second])
    (folder / "summary.json").unlink()
    assert "samples.jsonl is damaged" in bench.error(f"eval.resume={folder}")


def test_failed_samples_are_tried_again(bench, monkeypatch):
    with monkeypatch.context() as broken:
        broken.setattr("diffulex.strategies.block.BlockDiffusion.denoise", None)
        folder = bench("eval.dataset_limit=2", status=1)
    assert summary(bench(f"eval.resume={folder}"))["errors"] == 0
    assert untimed(samples(folder)) == untimed(samples(bench("eval.dataset_limit=2")))


@pytest.mark.slow
@pytest.mark.parametrize("repeats_the_command", [False, True])
def test_a_sweep_is_resumed_as_a_whole(bench, monkeypatch, repeats_the_command):
    monkeypatch.setattr("diffulex.bench.analysis.plot.draw", lambda *_: None)
    words = ["-m", "engine.block_size=4,8", *SAMPLED]
    whole = bench(*words, "eval.output_dir=whole")
    interrupt_after(monkeypatch, 3)
    bench(*words, status=130)
    (root,) = (bench.folder / "benchmark_results").iterdir()
    assert "was 8, and is now 2" in bench.error("-m", "engine.block_size=4,2", f"eval.resume={root}")
    bench(*(words if repeats_the_command else []), f"eval.resume={root}")
    for name in ("0_block_size=4", "1_block_size=8"):
        assert untimed(samples(root / name)) == untimed(samples(whole / name))
    assert (root / "sweep.csv").exists()


MINE = "from diffulex.strategies.block import BlockDiffusion\n\n\nclass Mine(BlockDiffusion):\n    pass\n"
TINY = ("eval.dataset_limit=1", "eval.max_tokens=2")


def change(path):
    """Gives what undoes it."""
    before = path.read_bytes() if path.exists() else None
    path.write_bytes((before or b"") + b"\n")
    return path.unlink if before is None else lambda: path.write_bytes(before)


@pytest.mark.slow
def test_a_change_in_any_module_that_the_strategy_imports_is_refused(bench, monkeypatch):
    bench.write("own/mine.py", MINE + "import first\ndef later():\n    from rules import deep\n")
    bench.write("own/first.py", "import second, json, torch, on_the_path.inner")
    watched = {
        "first.py": "own/first.py",
        "second.py": bench.write("own/second.py", ""),
        "rules/__init__.py": bench.write("own/rules/__init__.py", ""),
        "rules/deep.py": bench.write("own/rules/deep.py", "from . import deeper"),
        "rules/deeper.py": bench.write("own/rules/deeper.py", ""),
        "on_the_path.inner": bench.write("elsewhere/on_the_path/inner.py", ""),
    }
    monkeypatch.syspath_prepend(bench.folder / "elsewhere")
    folder = bench("engine.decoding_strategy=own/mine.py:Mine", *TINY)
    assert summary(folder)["model"]["files"]["strategy"].keys() == watched.keys()
    for name, path in watched.items():
        undo = change(bench.folder / path)
        assert f"a change in the strategy's files ({name})" in bench.error(f"eval.resume={folder}")
        undo()
    bench.write("own/unrelated.py", "")
    bench(f"eval.resume={folder}")


@pytest.mark.slow
def test_a_change_in_any_file_of_weights_tokens_or_templates_is_refused(bench):
    shutil.copytree(checkpoint("dream"), bench.folder / "model")
    shutil.copytree(adapter("dream-d2f"), bench.folder / "adapter")
    shutil.copytree(checkpoint("dream"), bench.folder / "tokenizer", ignore=shutil.ignore_patterns("*.safetensors"))
    large = bench.folder / "model" / "extra.bin"
    large.write_bytes(bytes(16 << 20))
    words = ("engine.model_path=model", "engine.lora_path=adapter", "engine.tokenizer_path=tokenizer")
    bench.write("run.yaml", "format: 1\neval: {dataset_name: demo}")
    resume = f"eval.resume={bench('--config', 'run.yaml', *words, *TINY)}"
    for part in ("model", "adapter", "tokenizer"):
        for name in ("chat_template.jinja", "merges.txt" if part == "model" else "chat_template.json"):
            undo = change(bench.folder / part / name)
            assert f"a change in the {part}'s files ({name})" in bench.error(resume)
            undo()
    undo = change(bench.folder / "tokenizer" / "tokenizer.json")
    assert "the tokenizer's files (tokenizer.json)" in bench.error(resume)
    undo()
    bench(resume)
    with large.open("r+b") as file:
        file.seek(100_000)  # between two probes
        file.write(b"1")
    assert "the model's files (extra.bin)" in bench.error(resume)


def test_only_cuda_has_gpus_listed(monkeypatch):
    config = resolve_config("demo", {"device": "cpu", "kernels": "torch"})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "A GPU")
    for device, gpus in (("cpu", []), ("mps", []), ("cuda:0", ["A GPU"])):
        object.__setattr__(config.options, "device", device)
        assert provenance.hardware(config)["gpus"] == gpus


def test_a_run_can_be_planned_for_mps(bench, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    bench("--device", "mps", "--dry-run", *TINY)
    assert "mps" in bench.out


def test_a_run_that_version_0_1_0_left_unfinished_resumes(bench):
    """That version wrote these files. Only the folder's path and the platform's name are replaced."""
    for path in (ROOT / "tests" / "bench" / "files" / "run_0.1.0").iterdir():
        bench.write(f"run/{path.name}", path.read_text().replace("FOLDER", str(bench.folder)))
    shutil.copytree(ROOT / "diffulex" / "demo", bench.folder / "model")
    bench.write("mine.py", MINE)
    kept, words = samples(bench.folder / "run"), ("eval.resume=run", "engine.device=cpu")

    older = shutil.copytree(bench.folder / "run", bench.folder / "older")
    record = json.loads((older / "run.json").read_text())
    del record["settings"]["eval.max_nfe"]  # as if the option had come later
    store.write_record(older / "run.json", record)
    assert "eval.max_nfe was None, and is now 3" in bench.error("eval.resume=older", *words[1:], "eval.max_nfe=3")

    folder = bench(*words)
    assert len(kept) == 2 and samples(folder)[:2] == kept and summary(folder)["samples"] == 4
    again = bench("--config", folder, *words[1:], "eval.output_dir=again")
    assert [each["response"] for each in samples(again)] == [each["response"] for each in samples(folder)]
    differences = json.loads(bench.command("compare", folder, again, "--json"))["differences"]
    assert [key for key in differences if not key.startswith(("hardware.", "versions."))] == ["model.name"]
    change(bench.folder / "model" / "tokenizer.json")
    assert "the model's files (tokenizer.json)" in bench.error(*words)


def test_a_hub_model_is_known_by_the_commit_of_its_revision(bench, monkeypatch):
    commits = {None: "a" * 40, "tuned": "b" * 40, "a" * 40: "a" * 40, "b" * 40: "b" * 40}
    for commit in ("a", "b", "c"):
        shutil.copytree(ROOT / "diffulex" / "demo", bench.folder / (commit * 40))
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda _, revision, **__: bench.folder / commits[revision])
    folder = bench("--model", "lab/model", "--revision", "tuned", *TINY)
    assert summary(folder)["model"]["weights_hash"] == "b" * 40
    assert "engine.revision was 'tuned', and is now None" in bench.error(
        f"eval.resume={folder}", "engine.revision=null"
    )
    bench(f"eval.resume={folder}")
    commits["tuned"] = "c" * 40
    assert "a change in the model's files (commit)" in bench.error(f"eval.resume={folder}")


def test_a_change_in_the_template_beside_an_adapter_is_refused(bench):
    tuned = shutil.copytree(adapter("dream-d2f"), bench.folder / "tuned")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(f"{checkpoint('dream')}/{name}", tuned)
    template = bench.write("tuned/chat_template.jinja", "{% for m in messages %}{{ m.content }}{% endfor %}")
    bench.write("run.yaml", "format: 1\neval: {dataset_name: demo, apply_chat_template: true}")
    folder = bench("--config", "run.yaml", "--model", checkpoint("dream"), "--lora-path", tuned, *TINY)
    template.write_text(template.read_text() + "{# the same prompts #}")
    assert "a change in the adapter's files (chat_template.jinja)" in bench.error(f"eval.resume={folder}")
