"""A whole engine that chooses its kernels, on the CPU."""

import json

import pytest

from diffulex.kernels import choosing, contests
from support import decode_file, load, load_for, run_golden
from support.parallel import MOE

TUNED = {"device": "cpu", "kernels": "torch", "tune_kernels": True}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(contests, "ROWS", choosing.ROWS[:2])
    return tmp_path / "diffulex"


def test_nothing_is_timed_on_a_cpu_unless_it_is_asked_for(cache):
    with load("sdar", device="cpu", kernels="torch") as llm:
        assert llm.stats().kernels == {} and not cache.exists()


def test_a_later_start_takes_the_cached_choices_which_give_the_golden_tokens(cache, monkeypatch):
    file = decode_file(MOE)
    with load_for(file, **TUNED) as llm:
        timed = llm.stats().kernels
    [path] = cache.glob("choices-*.json")
    outcomes = json.loads(path.read_text())
    assert list(outcomes) == list(timed)
    path.write_text(json.dumps({name: dict(zip(its, (2, 1), strict=True)) for name, its in outcomes.items()}))
    monkeypatch.delattr(choosing.Judge, "outcomes")
    with load_for(file, **TUNED) as llm:
        assert set(llm.stats().kernels.values()) == {"transposed", "grouped_mm"}
        run_golden(llm, file["cases"][:2])


@pytest.mark.slow
def test_ranks_choose_together(cache):
    file = decode_file(MOE)
    with load_for(file, **TUNED, tensor_parallel_size=2) as llm:
        assert llm.stats().kernels
        run_golden(llm, file["cases"][:2])


@pytest.mark.slow
def test_a_run_records_the_choices(bench):
    engine = [f"engine.{key}={value}" for key, value in TUNED.items()]
    folder = bench("engine.model_path=demo", "eval.dataset_limit=1", *engine)
    recorded = json.loads((folder / "summary.json").read_text())["kernels"]
    assert recorded and set(recorded.values()) <= {"linear", "transposed"}
