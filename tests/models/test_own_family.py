"""A family in a file of its own, held to transformers with the same change."""

import pickle
import subprocess
import sys
from importlib import metadata

import pytest
import torch

from diffulex import Diffulex, SamplingParams, UsageError
from diffulex.check import CheckFailed, check_family
from diffulex.cli import main
from diffulex.plugins import registry
from support import ROOT
from support.models import CHECKPOINTS, copy_of, edit_json, edit_tensors, inspect

FILE = ROOT / "examples" / "gated_family.py"
NAME = f"{FILE}:GATED"
GREEDY = SamplingParams(0, 8, ignore_eos=True)
REFERENCE = """
import torch
from safetensors.torch import load_file
from transformers import Qwen3Config, Qwen3ForCausalLM

def load(folder):
    model = Qwen3ForCausalLM(Qwen3Config.from_json_file(f"{folder}/config.json"))
    tensors = load_file(f"{folder}/model.safetensors")
    model.load_state_dict(tensors, strict=False)
    for index, layer in enumerate(model.model.layers):
        gate = tensors[f"model.layers.{index}.mlp.output_gate"].sigmoid()
        layer.mlp.register_forward_hook(lambda module, inputs, output, gate=gate: output * gate)
    return model
"""


@pytest.fixture
def gated(tmp_path):
    folder = copy_of(CHECKPOINTS / "sdar", tmp_path)
    edit_json(folder / "config.json", architectures=["GatedSDARForCausalLM"])
    gates = torch.randn(2, 64, generator=torch.Generator().manual_seed(0))
    edit_tensors(folder / "model.safetensors", {f"model.layers.{i}.mlp.output_gate": gates[i] for i in range(2)})
    (tmp_path / "reference.py").write_text(REFERENCE)
    return folder


def reference_for(folder):
    return registry.module_of(f"{folder.parent / 'reference.py'}:load").load(folder)


def tokens(model, **options):
    with Diffulex(model, device="cpu", decoding_strategy="block", block_size=4, **options) as llm:
        return llm.generate([[5, 6, 7]], GREEDY)[0].token_ids


def test_it_gives_the_tokens_of_its_reference(gated):
    assert (
        tokens(gated, model_name=NAME)
        == tokens(reference_for(gated), tokenizer_path=gated)
        != tokens(CHECKPOINTS / "sdar")
    )
    with pytest.raises(UsageError, match="'GatedSDARForCausalLM' is not supported"):
        tokens(gated)
    with pytest.raises(UsageError, match="Did you mean 'GATED'"):
        tokens(gated, model_name=f"{FILE}:GATD")


def test_an_entry_point_is_found_by_the_checkpoints_architecture(gated, monkeypatch):
    monkeypatch.syspath_prepend(FILE.parent)
    entry = metadata.EntryPoint("gated", "gated_family:GATED", "diffulex.families")
    monkeypatch.setattr(registry, "family_entry_points", lambda: {"gated": entry})
    assert inspect(gated).family == "gated" and tokens(gated) == tokens(gated, model_name=NAME)


def test_check_names_the_first_layer_that_differs(gated, capsys):
    words = ["check", "--model", str(gated), "--device", "cpu", "--reference", f"{gated.parent / 'reference.py'}:load"]
    assert main([*words, "--model-name", NAME]) == 0
    assert "ok  layer 1" in capsys.readouterr().out
    wrong = gated.parent / "wrong.py"
    wrong.write_text(FILE.read_text().replace("Gated(layer.mlp, gate)", "Gated(layer.mlp, gate * (1 + index))"))
    assert main([*words, "--model-name", f"{wrong}:GATED"]) == 1
    assert "The first difference is in layer 1" in capsys.readouterr().err
    reference = reference_for(gated)
    reference.model.norm.weight.data *= 2
    with pytest.raises(CheckFailed, match="in the final norm and the head"):
        check_family(gated, reference, model_name=NAME, device="cpu")


@pytest.mark.slow
def test_it_reaches_other_processes_even_without_its_file(gated, tmp_path):
    assert tokens(gated, model_name=NAME, tensor_parallel_size=2) == tokens(gated, model_name=NAME)
    (copy := tmp_path / "copy.py").write_text(FILE.read_text())
    info = pickle.dumps(inspect(gated, model_name=f"{copy}:GATED"))
    copy.unlink()
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).architecture.customize.__name__)"
    assert subprocess.check_output([sys.executable, "-c", script], input=info) == b"add_gates\n"


@pytest.mark.slow
def test_a_benchmark_runs_it_and_notices_a_change(gated, tmp_path, capsys):
    (copy := tmp_path / "copy.py").write_text(FILE.read_text())
    words = [
        f"engine.model_path={gated}",
        f"engine.model_name={copy}:GATED",
        "eval.dataset_limit=2",
        "eval.max_tokens=4",
    ]
    assert main(["bench", *words, "eval.use_run_subdirectory=false", f"eval.output_dir={tmp_path / 'run'}"]) == 0
    (tmp_path / "run" / "summary.json").unlink()
    copy.write_text(FILE.read_text().replace("sigmoid", "tanh"))
    assert main(["bench", f"eval.resume={tmp_path / 'run'}"]) == 2
    assert "copy.py" in capsys.readouterr().err
