"""An installed copy has everything, and runs outside the checkout."""

import json
import shutil
import subprocess
import sys
import venv
import zipfile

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


def install_and_bench(what, tmp_path):
    """The new environment borrows this one's libraries as a plain path, which leaves the editable install out."""
    venv.create(tmp_path / "env")
    python = tmp_path / "env" / "bin" / "python"
    own = run(python, "-c", "import site; print(site.getsitepackages()[0])").strip()
    (tmp_path / own / "borrowed.pth").write_text("\n".join(path for path in sys.path if path.endswith("-packages")))
    run(python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed", what, cwd=tmp_path)
    run(python.with_name("diffulex"), "bench", "eval.dataset_limit=4", "eval.output_dir=runs", cwd=tmp_path)
    [summary] = (tmp_path / "runs").glob("*/summary.json")
    assert json.loads(summary.read_text())["samples"] == 4
    return python, own


def test_a_wheel(source, tmp_path):
    tracked = {name for name in run("git", "ls-files", cwd=source).split() if "/" in name}
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, source)
    [wheel] = tmp_path.glob("*.whl")
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {name if name.startswith("diffulex/") else f"diffulex/{name}" for name in tracked} <= names
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"diffulex", "diffulex_bench"}
    install_and_bench(wheel, tmp_path)


def test_a_git_url_also_from_inside_the_checkout(source, tmp_path):
    python, own = install_and_bench(f"git+{source.as_uri()}", tmp_path)
    assert run(python, "-c", "import diffulex.samplers as s; print(s.__file__)", cwd=source).startswith(own)
