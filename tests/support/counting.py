"""Counts what a step would ask of a GPU, by running the real engine and the Triton ops on the meta device.

`PYTHONPATH=tests python -m support.counting` prints the table of tests/gpu/budgets.md.
"""

import contextlib
import dataclasses
import itertools
import json
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
from tokenizers import Tokenizer, models
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import KernelInterface

from diffulex import SamplingParams
from diffulex.bench.speed.shapes import SHAPES
from diffulex.config import resolve_config
from diffulex.engine.engine import Engine
from diffulex.engine.run import decoder_runner, head
from diffulex.engine.run import runner as runner_module
from diffulex.engine.run.graphs import Graphs
from diffulex.engine.run.ticket import Sampled, Ticket
from diffulex.engine.schedule.intake import Intake
from diffulex.kernels.gpu import TritonOps
from diffulex.kernels.gpu.card import Card
from diffulex.kernels.sampling import BEST, RESULTS
from diffulex.loading import load_tokenizer
from diffulex.loading.model import build_model

aten = torch.ops.aten

TEMPLATES = {
    "MultiBlock": "block",
    "Window": "multi_bd",
    "Editing": "dmax",
    "Canvas": "semi_ar",
    "StaleCache": "fast_dllm_v1",
}
"""The strategy that stands for each."""
COLUMNS = ("launches", "replayed", "syncs", "copies", "bytes")
_NO_WORK = {aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten._unsafe_view}
_GATHERS = {aten.index, aten.index_select, aten.embedding, aten.gather}


class Tally(TorchDispatchMode):
    """An op on the device is one launch, which moves each of its tensors once."""

    def __init__(self):
        super().__init__()
        self.counts, self.grids = Counter(), {}
        self.launches = "launches"
        self.batch = None

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        # In inference mode, an op that is made of others arrives whole.
        with self:
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if op is aten._to_copy.default and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            self.counts.update(syncs=1, copies=1)
            return _made_up_results(args[0])
        result = op(*args, **kwargs)
        inputs, outputs = _tensors((args, kwargs)), _tensors(result)
        if op.is_view or op.overloadpacket in _NO_WORK or not any(each.is_meta for each in inputs + outputs):
            return result
        if any(each.is_cpu and each.dim() for each in inputs):
            is_queued = kwargs.get("non_blocking") or (op is aten.copy_.default and args[2:] == (True,))
            self.counts.update(copies=1, syncs=int(not is_queued))
        else:
            moved = outputs * 2 if op.overloadpacket in _GATHERS else inputs + outputs
            self.counts.update({self.launches: 1, "bytes": sum(each.nbytes for each in moved)})
        return result

    def launch(self, kernel, grid, *args, **options):
        """Of the pool a kernel moves only the batch's share, and of the experts at most one for each pick."""
        name, named = kernel.fn.__name__, dict(zip(kernel.arg_names, args, strict=False)) | options
        sizes = {key: value.nbytes for key, value in named.items() if isinstance(value, torch.Tensor)}
        if "pool_ptr" in sizes:
            reaches = [int(see.max()) for see in self.batch.see.split(self.batch.starts.diff().tolist())]
            sizes["pool_ptr"] //= named["pool_slots"]
            sizes["pool_ptr"] *= sum(reaches) if name == "_attend" else named["count"]
            sizes.pop("table_ptr", None)
        if name == "_grouped_product":
            sizes["values_ptr"] //= named["EXPERTS"]
            sizes["values_ptr"] *= min(named["EXPERTS"], len(named["order_ptr"]))
        self.counts.update({self.launches: 1, "bytes": sum(sizes.values())})
        self.grids[name] = grid

    def record(self, run):
        def replay():
            self.counts["launches"] += 1
            self.launches = "replayed"
            run()
            self.launches = "launches"

        return replay


def _tensors(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _made_up_results(results):
    names = RESULTS + BEST * ((results.shape[1] - len(RESULTS)) // len(BEST))
    return torch.tensor([5 if name in ("token", "argmax", "id") else 0.4 for name in names]).repeat(len(results), 1)


class _Unread:
    names = ()

    def copy(self, *_):
        pass


class MetaEngine:
    """In bfloat16, with an H100's tiles."""

    def __init__(self, config):
        with tempfile.TemporaryDirectory() as scratch:
            folder, words = Path(scratch), {"<eos>": 0, "<mask>": 1, **{f"w{i}": i for i in range(2, 54)}}
            Tokenizer(models.WordLevel(words, "<eos>")).save(str(folder / "tokenizer.json"))
            (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
            (folder / "config.json").write_text(json.dumps(config))
            options = {"device": "cpu", "dtype": "bfloat16", "num_pages": 1024, "max_num_batched_tokens": 16384}
            config = resolve_config(scratch, options)
            self.tokenizer = load_tokenizer(config.model)
        self.config = dataclasses.replace(config, options=dataclasses.replace(config.options, device="meta"))

        def unloaded(info, quantize_activations, **how):
            return build_model(info.architecture, _Unread(), **how)

        with (
            mock.patch.object(runner_module, "select_ops", lambda *_: TritonOps(Card())),
            mock.patch.object(decoder_runner, "load_model", unloaded),
        ):
            self.runner = decoder_runner.DecoderRunner(self.config)

    def count(self, strategy, requests, sampled=False, **options):
        """The tally of the second step, after prompts of 128 tokens."""
        engine, tally = Engine(self.config, self.tokenizer, self.runner), Tally()
        self.runner.capture(tally.record, at_once=False)
        intake = Intake(self.config, self.tokenizer, engine.num_pages, itertools.count())
        params = SamplingParams(
            float(sampled), 64, top_p=0.9, seed=0, decoding_strategy=strategy, decoding_options=options
        )
        with warnings.catch_warnings(action="ignore"):  # any model runs any strategy here
            outputs = [engine.add(intake([2 + i % 50, 2 + i // 50] * 64, params)) for i in range(requests)]
        launch = self.runner.launch

        def skipped(work):
            rows = _made_up_results(torch.empty(len(work.table), len(RESULTS) + 20 * len(BEST)))
            width = self.config.model.hidden_size
            return Ticket(Sampled(rows, torch.empty(len(rows), width, dtype=torch.bfloat16, device="meta")))

        def noting(work):
            tally.batch = work.batch
            return launch(work)

        with mock.patch.object(self.runner, "launch", skipped):
            engine.step()
        with _launching_into(tally), mock.patch.object(self.runner, "launch", noting), tally:
            engine.step()
        assert [(output.error, output.nfe) for output in outputs] == [(None, 2)] * requests, outputs[0].error
        return tally


@contextlib.contextmanager
def _launching_into(tally):
    def launcher(kernel, grid):
        return lambda *args, **options: tally.launch(kernel, grid, *args, **options)

    def recorded(*args, graph=Graphs._graph):
        """Recording happens once, and is no part of a step."""
        before = tally.counts.copy()
        made, tally.counts = graph(*args), before
        return made

    with (
        mock.patch.object(Graphs, "_graph", recorded),
        mock.patch.object(KernelInterface, "__getitem__", launcher),
        mock.patch.dict(head.CHUNK_ELEMENTS, meta=head.CHUNK_ELEMENTS["cuda"]),
        mock.patch.object(Graphs, "_check", lambda _, graph, *results: graph.replay()),
    ):
        yield


def budgets(shape):
    """For each template and number of requests, the counts of a greedy and of a sampled step."""
    engine = MetaEngine(SHAPES[shape].config)
    for (template, strategy), requests in itertools.product(TEMPLATES.items(), (1, 64)):
        both = [engine.count(strategy, requests, sampled, block_size=32).counts for sampled in (False, True)]
        yield template, requests, both


if __name__ == "__main__":
    for shape in ("8B", "LLaDA2-mini"):
        for template, requests, (greedy, sampled) in budgets(shape):
            *counts, size = ((greedy | sampled)[column] for column in COLUMNS)
            cells = shape, f"`{template}`", requests, *counts, -(-size // 10**8) / 10
            print("|", " | ".join(map(str, cells)), "|", flush=True)
