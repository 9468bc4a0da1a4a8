"""Two runs in one folder, a full disk, a read-only folder and a dead worker."""

import errno
import os
import shlex
from pathlib import Path

import psutil
import pytest

from diffulex.bench import store
from support.bench import samples, summary, untimed

TINY = ("eval.dataset_limit=3", "eval.max_tokens=4", "eval.temperature=1.5", "engine.max_num_reqs=1")
IN_PLACE = ("eval.output_dir=out", "eval.use_run_subdirectory=false")
SWEEP = ("-m", "engine.block_size=4,8")


@pytest.fixture(autouse=True)
def no_plot(monkeypatch):
    monkeypatch.setattr("diffulex.bench.analysis.plot.draw", lambda *_: None)


def resume_as_told(bench, cause):
    (line,) = (line for line in bench.err.splitlines() if line.startswith("error: "))
    assert cause in line and "Traceback" not in bench.err and bench.err.endswith(line + "\n")
    return bench(*shlex.split(line.partition("To go on: diffulex bench ")[2]))


def fail_from_write(patch, number, code):
    """Each file that is opened for writing below out/ from this one on gets half of its text, and then the error."""
    opened = []

    def open_failing(path, mode="r", *args, real=Path.open, **kwargs):
        file = real(path, mode, *args, **kwargs)
        if mode in ("w", "a") and path.parts[0] == "out":
            opened.append(path)
            if len(opened) > number:

                def write(text, real=file.write):
                    real(text[: len(text) // 2])
                    raise OSError(code, os.strerror(code))

                file.write = write
        return file

    patch.setattr(Path, "open", open_failing)
    return opened


@pytest.mark.slow
@pytest.mark.parametrize("sweep", [(), SWEEP])
def test_the_folder_is_locked_at_every_write(bench, monkeypatch, sweep):
    checked = []

    def write_whole(path, text, real=store.write_whole):
        with pytest.raises(store.UsageError, match="Another process"), store.locked(Path("out")):
            pass
        checked.append(path.name)
        real(path, text)

    monkeypatch.setattr(store, "write_whole", write_whole)
    bench(*sweep, *TINY, *IN_PLACE, "eval.original_files=true")
    assert (checked[0], checked[-1][:5]) == ("config.yaml", "sweep" if sweep else "resul")
    bench("eval.resume=out")


@pytest.mark.slow
@pytest.mark.parametrize("sweep", [(), SWEEP])
def test_the_later_of_two_runs_writes_nothing(bench, sweep):
    (folder := bench.folder / "out").mkdir()
    with store.locked(folder):
        assert "Another process is still running out" in bench.error(*sweep, *TINY, *IN_PLACE)
    assert {path.name for path in folder.iterdir()} <= {".lock"}


@pytest.mark.slow
@pytest.mark.parametrize("words", [("eval.trace=true",), (*SWEEP, "eval.dataset_limit=1")])
def test_a_disk_that_fills_at_any_write_loses_nothing(bench, monkeypatch, words):
    def answers(root):
        return [untimed(samples(path.parent)) for path in sorted(root.rglob("summary.json"))]

    words = (*TINY, *words, *IN_PLACE)
    with monkeypatch.context() as patch:
        writes = fail_from_write(patch, 1000, errno.ENOSPC)
        whole = bench(*words).rename("whole")
    first_files = 5 if "-m" in words else 2
    for number in range(len(writes)):
        with monkeypatch.context() as patch:
            fail_from_write(patch, number, errno.ENOSPC)
            bench(*words, status=2 if number < first_files else 1)
        assert not list(Path("out").rglob("*.part"))
        if number < first_files:
            assert "No space left on device. Nothing has run, so repeat the command" in bench.err
            folder = bench(*words)
        else:
            folder = resume_as_told(bench, "No space left on device")
        assert answers(folder) == answers(whole)
        folder.rename(f"after_{number}")


@pytest.mark.slow
@pytest.mark.parametrize("code", [errno.EROFS, errno.EACCES])
def test_a_read_only_folder_gets_one_line(bench, monkeypatch, code):
    """The error is patched in, since permissions don't bind root."""
    folder = bench(*TINY, *IN_PLACE)

    def refuse(path, *args, **kwargs):
        raise OSError(code, os.strerror(code), str(path))

    with monkeypatch.context() as patch:
        patch.setattr("tempfile.mkdtemp", lambda *_: refuse("scratch"))
        bench.command("check", "block", status=1)
        assert bench.err == f"error: scratch: {os.strerror(code)}.\n"
    with monkeypatch.context() as patch:
        patch.setattr(store, "FileLock", refuse)
        bench("eval.resume=out", "--dry-run")
        bench("eval.resume=out", status=1)
    assert resume_as_told(bench, os.strerror(code)) == folder


@pytest.mark.slow
def test_a_dead_worker_gets_one_line(bench, monkeypatch):
    before = set(psutil.Process().children())

    def append_line(path, record, real=store.append_line):
        real(path, record)
        monkeypatch.setattr(store, "append_line", real)
        (worker,) = set(psutil.Process().children()) - before
        worker.kill()

    monkeypatch.setattr(store, "append_line", append_line)
    bench(*TINY, *IN_PLACE, "engine.device=cpu", "engine.tensor_parallel_size=2", status=1)
    assert len(kept := samples(Path("out"))) == 1
    folder = resume_as_told(bench, "was killed by SIGKILL")
    assert summary(folder)["samples"] == 3 and samples(folder)[:1] == kept
