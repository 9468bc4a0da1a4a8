"""What the tests of both kinds of parallelism share."""

import contextlib
import ipaddress
import json
import shutil
import subprocess
import sys
import time
import warnings
from unittest import mock

import psutil

from diffulex import Diffulex, DiffulexWarning, Sequence
from support import MASK, ROOT, adapter, checkpoint, decode_file, run_golden
from support.pairs import WIDE, params

DENSE, LORA, MOE = "multi_bd.sdar", "d2f.dream", "dmax.llada2"
PATIENCE = 120
"""Seconds to wait for what should take one or two, on a machine that may be busy."""

OWN_STRATEGY = """
from dataclasses import dataclass
from diffulex import Forward, Strategy

def leftmost(seq):
    return seq.first_masked

@dataclass(frozen=True, kw_only=True)
class OneByOne(Strategy):
    def start(self, seq):
        seq.grow(seq.limit)
    def plan(self, seq, state):
        return Forward(0, seq.limit, [seq.limit] * seq.limit, [leftmost(seq)])
    def apply(self, seq, state, prediction):
        seq.accept(prediction, [leftmost(seq)])
    def preempt(self, seq, state):
        pass
"""


class Golden:
    """An engine for a golden file, on a copy of its checkpoint that names the wrong mask id."""

    def __init__(self, name, folder, **options):
        self.file = decode_file(name)
        self.folder = shutil.copytree(checkpoint(self.file["checkpoint"]), folder / "model")
        config = self.folder / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"mask_token_id": 300}))
        self.plain = {
            "device": "cpu",
            "num_pages": 512,
            "mask_token_id": MASK,
            "decoding_strategy": self.file["strategy"],
            "lora_path": self.file["adapter"] and adapter(self.file["adapter"]),
        }
        self.options = self.plain | options
        before = descendants()
        with _quiet():
            self.llm = Diffulex(self.folder, **self.options)
        self.processes = [process for process in descendants() if process not in before]

    def reconfigure(self, **options):
        with _quiet():
            self.llm.reconfigure(**self.options | options)
        return self.llm

    def single(self, **options):
        with _quiet():
            return Diffulex(self.folder, **self.plain | options)

    def check_with_and_without_preemption(self):
        cases = self.file["cases"]
        run_golden(self.reconfigure(), cases)
        short = [case for case in cases if len(case["prompt_ids"]) + case["max_tokens"] < 100]
        outputs = run_golden(self.reconfigure(page_size=4, num_pages=30), short)
        stats = self.llm.stats()
        assert stats.preemptions == sum(output.preemptions for output in outputs) > 0
        assert stats.pages_in_use == 0

    def check_wider_steps(self):
        """Kept branches, hooks, hidden keys, scattered rows, holes and guesses, in one batch, against one device."""
        asked = [params(variant, trace=True, ignore_eos=True, speculative_steps=n) for variant in WIDE for n in (0, 3)]
        prompts = [[17, 250, 3, 99, 141, 58, 188]] * len(asked) + [[5, *[None] * 20, 6, None]]
        asked.append(params("wino", 0.7, seed=1, trace=True, options={"block_size": 32}))
        with _quiet(), mock.patch.object(Sequence, "keep", autospec=True, side_effect=Sequence.keep) as keep:
            expected = self.single(page_size=4).generate(prompts, asked)
        with _quiet():
            outputs = self.reconfigure(page_size=4).generate(prompts, asked)
        assert keep.called and any(write.how == "erased" for output in expected for write in output.trace)
        for ours, theirs in zip(outputs, expected, strict=True):
            assert (ours.error, ours.token_ids, ours.steps) == (None, theirs.token_ids, theirs.steps)
            assert [write[:4] for write in ours.trace] == [write[:4] for write in theirs.trace]
        assert any(output.nfe < output.steps for output in outputs) and self.llm.stats().pages_in_use == 0


@contextlib.contextmanager
def _quiet():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DiffulexWarning)
        yield


def descendants(pid=None):
    return [process for process in psutil.Process(pid).children(recursive=True) if is_alive(process)]


def named(processes, text):
    return [process for process in processes if is_alive(process) and text in " ".join(process.cmdline())]


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def assert_only_loopback(processes):
    """Both ends of every socket, and at least one listener."""
    sockets = [each for process in processes if is_alive(process) for each in process.net_connections()]
    assert any(each.status == psutil.CONN_LISTEN for each in sockets)
    for address in [end.ip for each in sockets for end in (each.laddr, each.raddr) if end]:
        assert ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


@contextlib.contextmanager
def script(folder, source, **popen):
    """Run a script, and give its process and the first line that it prints."""
    path = folder / "script.py"
    path.write_text(f"import sys\nsys.path.insert(0, {str(ROOT / 'tests')!r})\n{source}")
    with subprocess.Popen([sys.executable, "-u", path], stdout=subprocess.PIPE, text=True, **popen) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.kill()
