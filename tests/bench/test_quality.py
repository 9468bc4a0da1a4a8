import re

import pytest

from diffulex.bench import quality
from support import ROOT


@pytest.mark.slow
def test_fewer_bits_lie_further_from_float32(capsys):
    quality.main(["demo", str(ROOT / "bench/demo/data/test.jsonl"), "--limit", "2"])
    rows = dict(re.findall(r"^\| (.*) \| ([\d.]+) \|", capsys.readouterr().out, re.MULTILINE))
    assert len(rows) == len(quality.OPTIONS) + len(quality.CHECKPOINTS)
    assert float(rows['`quantization="int8"`']) < float(rows["Layers in int4, a scale for each 32"])
