"""A load generator for an OpenAI-compatible server: `python -m diffulex.bench.load URL`."""

import argparse
import dataclasses
import http.client
import json
import os
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from diffulex.cli import flags
from diffulex.console.mishaps import run_command
from diffulex.contract.errors import UsageError
from diffulex.contract.options import Checked, option, options_of

FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class Load(Checked):
    requests: int = option(256, "Requests in all.", low=1)
    clients: int = option(
        16, "Clients, each of which sends its next request when its last has ended.", low=1, high=4096
    )
    max_tokens: int = option(128, "Most tokens in an answer.", low=1)
    temperature: float = option(0.0, "0 decodes greedily.", low=0)
    chat: bool = option(True, "Send each prompt as a user's message, not as a plain completion.")
    disconnect: float = option(0.0, "Share of requests whose client leaves at the first token.", low=0, high=1)
    timeout: float = option(600.0, "Seconds to wait for the server's next byte.", low=0.001)
    extra: str = option("{}", "More fields for each request, as a JSON object.")


@dataclass(frozen=True)
class Sample:
    outcome: str
    """Either "completed", "disconnected", or what went wrong."""
    latency: float = 0.0
    first_token: float | None = None
    tokens: int = 0


class Client:
    def __init__(self, url: str, load: Load, api_key: str | None) -> None:
        try:
            parts = urlsplit(url)
            self._address = (parts.hostname or "", parts.port)
            extra = json.loads(load.extra)
        except ValueError as error:
            raise UsageError(f"Cannot read the URL or --extra: {error}") from None
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise UsageError(f"The URL must start with http:// or https://, not {url!r}.")
        if not isinstance(extra, dict):
            raise UsageError("--extra must be a JSON object.")
        self._connection = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self._root = parts.path.rstrip("/").removesuffix("/v1") + "/v1"
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )
        self._load = load
        self._fields = {"model": self._model(url), "max_tokens": load.max_tokens, "temperature": load.temperature}
        self._fields |= extra | {"stream": True, "stream_options": {"include_usage": True}}

    def ask(self, prompt: str, leave: bool) -> Sample:
        asked = {"messages": [{"role": "user", "content": prompt}]} if self._load.chat else {"prompt": prompt}
        path = self._root + ("/chat/completions" if self._load.chat else "/completions")
        connection = self._connection(*self._address, timeout=self._load.timeout)
        began = time.perf_counter()
        try:
            connection.request("POST", path, json.dumps(self._fields | asked), self._headers)
            with connection.getresponse() as response:
                if response.status != 200:
                    return Sample(f"HTTP {response.status}: {_reason(response.read())}")
                return _read_stream(response, began, leave)
        except (OSError, ValueError, http.client.HTTPException) as error:
            return Sample(type(error).__name__)
        finally:
            connection.close()

    def _model(self, url: str) -> str:
        connection = self._connection(*self._address, timeout=self._load.timeout)
        try:
            connection.request("GET", self._root + "/models", headers=self._headers)
            response = connection.getresponse()
            status, body = response.status, response.read()
        except (OSError, http.client.HTTPException) as error:
            raise UsageError(f"Cannot reach {url}: {error}") from None
        finally:
            connection.close()
        try:
            return json.loads(body)["data"][0]["id"]
        except (ValueError, LookupError, TypeError):
            raise UsageError(f"{url} lists no model. It answers HTTP {status}: {_reason(body)}") from None


def _reason(body: bytes) -> str:
    try:
        return json.loads(body)["error"]["message"]
    except (ValueError, LookupError, TypeError):
        return body[:200].decode(errors="replace")


def _read_stream(response: http.client.HTTPResponse, began: float, leave: bool) -> Sample:
    first_token, tokens = None, 0
    for line in response:
        if not line.startswith(b"data:"):
            continue
        if (data := line.removeprefix(b"data:").strip()) == b"[DONE]":
            return Sample("completed", time.perf_counter() - began, first_token, tokens)
        event = json.loads(data)
        if "error" in event:
            return Sample(f"error in the stream: {_reason(data)}")
        tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
        pieces = [choice.get("delta", choice) for choice in event.get("choices", ())]
        if any(piece.get(key) for piece in pieces for key in ("text", "content", "reasoning_content", "tool_calls")):
            if leave:
                return Sample("disconnected")
            first_token = first_token or time.perf_counter() - began
    return Sample("the stream broke off")


def run(url: str, prompts: list[str], load: Load, api_key: str | None = None) -> dict[str, Any]:
    """Send the prompts in turn, over and over, and report on it."""
    client = Client(url, load, api_key)

    def ask(index: int) -> Sample:
        leave = int((index + 1) * load.disconnect) > int(index * load.disconnect)
        return client.ask(prompts[index % len(prompts)], leave)

    began = time.perf_counter()
    with ThreadPoolExecutor(load.clients) as pool:
        samples = list(pool.map(ask, range(load.requests)))  # which, if interrupted, cancels those that wait
    return {"format": FORMAT, "load": dataclasses.asdict(load), **summarize(samples, time.perf_counter() - began)}


def summarize(samples: list[Sample], seconds: float) -> dict[str, Any]:
    """Only completed requests count, in the percentiles and in the throughput."""
    completed = [sample for sample in samples if sample.outcome == "completed"]
    return {
        "seconds": seconds,
        "outcomes": dict(Counter(sample.outcome for sample in samples)),
        "latency_seconds": _percentiles([sample.latency for sample in completed]),
        "time_to_first_token_seconds": _percentiles([each.first_token for each in completed if each.first_token]),
        "requests_per_second": len(completed) / seconds,
        "tokens_per_second": sum(sample.tokens for sample in completed) / seconds,
    }


def _percentiles(values: list[float]) -> dict[str, float] | None:
    return {f"p{rank}": float(np.percentile(values, rank)) for rank in (50, 95)} if values else None


def read_prompts(path: Path | None) -> list[str]:
    """One prompt a line. In a .jsonl file, each line's "prompt" or "question"."""
    source = path or resources.files("diffulex.bench").joinpath("demo/data/test.jsonl")
    try:
        lines = [line for line in source.read_text(encoding="utf-8-sig").split("\n") if line.strip()]
    except (OSError, UnicodeError) as error:
        raise UsageError(f"Cannot read {source} as UTF-8: {error}") from None
    if not lines:
        raise UsageError(f"{source} holds no prompt.")
    return [_prompt_of(line, source.name) for line in lines] if source.name.lower().endswith(".jsonl") else lines


def _prompt_of(line: str, file: str) -> str:
    try:
        row = json.loads(line)
    except ValueError:
        row = None
    if not isinstance(row, dict) or not isinstance(prompt := row.get("prompt", row.get("question")), str):
        raise UsageError(f'{file} has a line that is not a JSON object with a "prompt" or "question": {line[:80]}')
    return prompt


def describe(report: dict[str, Any]) -> str:
    lines = [f"{count:>8}  {outcome}" for outcome, count in report["outcomes"].items()]
    for label, key in (("latency", "latency_seconds"), ("time to first token", "time_to_first_token_seconds")):
        if report[key]:
            lines.append(f"{label:<21}p50 {report[key]['p50'] * 1000:.1f} ms, p95 {report[key]['p95'] * 1000:.1f} ms")
    rates = f"{report['tokens_per_second']:.1f} tokens/s, {report['requests_per_second']:.2f} requests/s"
    return "\n".join([*lines, f"{'throughput':<21}{rates}, over {report['seconds']:.1f} s"])


def main(argv: list[str]) -> int:
    """The exit status is 1 if any request failed."""
    parser = argparse.ArgumentParser(prog="python -m diffulex.bench.load", description=__doc__, allow_abbrev=False)
    parser.add_argument("url", help="The server's address, as it printed it.")
    parser.add_argument("--prompts", type=Path, help="A .txt or .jsonl file. By default the demo model's questions.")
    parser.add_argument("--api-key", default=os.environ.get("DIFFULEX_API_KEY"), help="Or set DIFFULEX_API_KEY.")
    parser.add_argument("--json", action="store_true", help="Print the report as JSON.")
    flags.add_flags(parser, "load", options_of(Load).values(), "load.")
    args = flags.parse(parser, argv)
    report = run(args.url, read_prompts(args.prompts), Load(**flags.given(args, "load.")), args.api_key)
    print(json.dumps(report, indent=2) if args.json else describe(report))
    return int(bool(report["outcomes"].keys() - {"completed", "disconnected"}))


if __name__ == "__main__":
    sys.exit(run_command(lambda: main(sys.argv[1:])))
