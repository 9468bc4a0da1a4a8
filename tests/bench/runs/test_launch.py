"""Sweeps through Hydra's launcher plug-ins."""

import json

import pytest
import submitit
import yaml

from support.bench import samples, summary, untimed

pytestmark = pytest.mark.slow
SWEEP = ("-m", "eval.seed=1,2", "eval.dataset_limit=2", "eval.max_tokens=4", "eval.temperature=1")


@pytest.fixture(autouse=True)
def no_plot(monkeypatch):
    monkeypatch.setattr("diffulex.bench.analysis.plot.draw", lambda *_: None)


@pytest.fixture
def cluster(monkeypatch):
    """In Slurm's place: it keeps each array's parameters and size, and runs the jobs here unless it is `down`."""

    class Cluster(submitit.DebugExecutor):
        arrays, down = [], False

        def __init__(self, folder, **_):
            super().__init__(folder)

        def map_array(self, job, *columns):
            self.arrays.append({**self.parameters, "size": len(columns[0]), "folder": str(self.folder)})
            if self.down:
                raise RuntimeError("sbatch: no such partition")
            return super().map_array(job, *columns)

    monkeypatch.setattr(submitit, "AutoExecutor", Cluster)
    return Cluster


def points(root):
    return [root / point["folder"] for point in json.loads((root / "sweep.json").read_text())["points"]]


def test_a_launched_sweep_resumes_in_another_process_with_a_local_ones_answers(bench, cluster, monkeypatch):
    local, root = bench(*SWEEP), bench(*SWEEP, "hydra/launcher=submitit_local")
    assert "AUP" in bench.out and {"sweep.csv", "launcher.json"} < {path.name for path in root.iterdir()}
    last = points(root)[-1]
    (last / "summary.json").unlink()
    (last / "samples.jsonl").write_text((last / "samples.jsonl").read_text().splitlines(keepends=True)[0])
    monkeypatch.setattr(submitit, "AutoExecutor", submitit.auto.auto.AutoExecutor)
    assert bench(f"eval.resume={root}") == root
    assert "Sending 1 of 2 runs" in bench.err and len(list(root.glob(".submitit/*/*_result.pkl"))) == 1
    assert summary(last)["resumes"] == 1
    for ours, theirs in zip(points(root), points(local), strict=True):
        assert untimed(samples(ours)) == untimed(samples(theirs))
        assert all(summary(ours)[key] == summary(theirs)[key] for key in ("settings", "origins", "hardware"))
        assert (ours / "config.yaml").read_text() == (theirs / "config.yaml").read_text()


def test_slurm_gets_one_array_and_the_job_decides_what_depends_on_the_machine(bench, cluster, monkeypatch):
    cluster.down = True
    slurm = ("hydra/launcher=submitit_slurm", "hydra.launcher.partition=gpu", "hydra.sweep.dir=out")
    with monkeypatch.context() as login_node:
        login_node.setattr("diffulex.config.choose_device", lambda *_, **__: "cuda")
        bench(*SWEEP, *slurm, status=1)
    assert "no such partition" in bench.err and "diffulex bench eval.resume=out" in bench.err
    first = points(bench.folder / "out")[0]
    assert not {"device", "dtype"} & yaml.safe_load((first / "config.yaml").read_text())["engine"].keys()
    assert "eval.max_tokens was 4" in bench.error("eval.resume=out", "eval.max_tokens=5")

    cluster.down = False
    moved = (bench.folder / "out").rename(bench.folder / "moved")
    bench("eval.resume=moved", "hydra.launcher.timeout_min=7")
    array = cluster.arrays[-1]
    assert (array["size"], array["slurm_partition"], array["timeout_min"]) == (2, "gpu", 7)
    assert array["folder"] == f"{moved}/.submitit/%j"
    assert summary(points(moved)[0])["settings"]["engine.device"] == "cpu" and summary(points(moved)[0])["hardware"]
    bench("eval.resume=moved")
    assert len(cluster.arrays) == 2


def test_a_failed_job_is_named_and_its_point_can_be_finished_here(bench, cluster, monkeypatch):
    with monkeypatch.context() as node:
        node.setattr("diffulex.api.start_backend", lambda *_: 1 / 0)
        bench(*SWEEP[2:], "hydra/launcher=submitit_slurm", "hydra.run.dir=out", status=1)
    assert "1 of 1 jobs failed. The first is out: division by zero" in bench.err
    assert summary(bench("eval.resume=out", "hydra/launcher=basic"))["samples"] == 2
    assert len(cluster.arrays) == 1 and not (bench.folder / "out/launcher.json").exists()


def test_a_gpu_may_be_asked_for_where_there_is_none_to_submit_from(bench):
    bench(*SWEEP, "hydra/launcher=submitit_slurm", "engine.device=cuda:7", "--dry-run")
    assert "cuda:7" in bench.out
