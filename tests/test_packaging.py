"""An installed copy has everything, and runs outside the checkout."""

import json
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from support import ROOT

pytestmark = pytest.mark.slow

PACKAGED = ("diffulex", "strategies", "samplers", "configs", "bench")


def run(*command, cwd=None):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def source(tmp_path):
    """A git repository with the working tree's files, since building leaves litter."""
    folder = tmp_path / "source"
    for name in PACKAGED:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    run("git", "init", "-q", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-qm", "Test", cwd=folder)
    return folder


def test_an_install_from_a_git_url_has_every_file_and_runs_anywhere(source, tmp_path):
    """pip builds a wheel on the way. The environment borrows this one's libraries, but not its editable install."""
    venv.create(tmp_path / "env")
    python = tmp_path / "env" / "bin" / "python"
    own = Path(run(python, "-c", "import site; print(site.getsitepackages()[0])").strip())
    (own / "borrowed.pth").write_text("\n".join(path for path in sys.path if path.endswith("-packages")))
    alone = ("--no-deps", "--no-build-isolation", "--ignore-installed", "--no-compile")
    run(python, "-m", "pip", "install", *alone, f"git+{source.as_uri()}", cwd=tmp_path)

    tracked = [name for name in run("git", "ls-files", cwd=source).split() if "/" in name]
    assert [name for name in tracked if not (own / "diffulex" / name.removeprefix("diffulex/")).is_file()] == []
    assert {path.name for path in own.iterdir() if not path.suffix} == {"diffulex", "diffulex_bench"}

    run(python.with_name("diffulex"), "bench", "eval.dataset_limit=4", "eval.output_dir=runs", cwd=tmp_path)
    [summary] = (tmp_path / "runs").glob("*/summary.json")
    assert json.loads(summary.read_text())["samples"] == 4
    inside_the_checkout = run(python, "-c", "import diffulex.samplers as s; print(s.__file__)", cwd=source)
    assert inside_the_checkout.startswith(str(own))
