import json

import pytest

from diffulex import UsageError
from diffulex.bench import load


@pytest.mark.slow
def test_it_reports_what_the_server_counted(server, capsys):
    before = server.metrics()
    flags = ["--api-key", server.key, "--requests", "20", "--clients", "4", "--max-tokens", "8", "--json"]
    assert load.main([server.url, *flags, "--extra", '{"ignore_eos": true}']) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["format"], report["outcomes"]) == (1, {"completed": 20})
    generated = server.metrics()["generated_tokens_total"] - before["generated_tokens_total"]
    assert report["tokens_per_second"] * report["seconds"] == pytest.approx(generated) == 160
    first, whole = report["time_to_first_token_seconds"], report["latency_seconds"]
    assert 0 < first["p50"] <= whole["p50"] <= whole["p95"] <= report["seconds"]


def test_it_leaves_and_reports_refusals(server, capsys):
    flags = [f"{server.url}/v1", "--api-key", server.key, "--requests", "10", "--max-tokens", "8", "--no-chat"]
    assert load.main([*flags, "--disconnect", "0.2", "--extra", '{"ignore_eos": true}']) == 0
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("8  completed", "2  disconnected", "p95", "tokens/s"))
    assert load.main([*flags, "--extra", '{"best_of": 2}']) == 1
    assert "10  HTTP 400: The field 'best_of'" in capsys.readouterr().out
    with pytest.raises(UsageError, match="401"):
        load.main([server.url, "--api-key", "wrong"])


def test_only_completed_requests_count():
    samples = [load.Sample("completed", seconds, seconds / 10, 5) for seconds in range(1, 102)]
    report = load.summarize([*samples, load.Sample("disconnected")], 10)
    assert report["latency_seconds"] == {"p50": 51, "p95": 96}
    assert report["time_to_first_token_seconds"] == pytest.approx({"p50": 5.1, "p95": 9.6})
    assert (report["tokens_per_second"], report["requests_per_second"]) == (50.5, 10.1)


def test_prompt_files(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(b'\xef\xbb\xbf{"prompt": "a"}\r\n\r\n{"question": "b"}')
    (tmp_path / "a.txt").write_bytes(b"a\r\nb\r\n")
    assert load.read_prompts(tmp_path / "a.jsonl") == load.read_prompts(tmp_path / "a.txt") == ["a", "b"]
    (tmp_path / "a.jsonl").write_text('{"text": "a"}')
    with pytest.raises(UsageError, match="question"):
        load.read_prompts(tmp_path / "a.jsonl")
