"""The files that the original Diffulex's benchmark writes, made from ours."""

import json
import math
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import stdev
from typing import NamedTuple

from diffulex.contract.original import mean_ratio, ratio

from .. import store
from ..store import FORMAT, Record

# Decoding ends with the answer, so the full text is the truncated one.
_RESPONSE_FILES = ("0x0_full_responses.json", "0x1_truncated_responses.json", "0x2_extracted_responses.json")


class Response(NamedTuple):
    text: str
    tokens: int
    filled: int
    """With the EOS and what follows it."""
    nfe: int
    seconds: float


def write_responses(folder: Path, responses: Sequence[Response], seconds: float) -> None:
    count, tokens, nfe = len(responses), sum(r.tokens for r in responses), sum(r.nfe for r in responses)
    tpf = mean_ratio((each.filled, each.nfe) for each in responses)
    stats = {
        "format": FORMAT,
        "total_samples": count,
        "total_tokens": tokens,
        "total_nfe": nfe,
        "total_time": seconds,
        "avg_tokens_per_sample": ratio(tokens, count),
        "avg_nfe_per_sample": ratio(nfe, count),
        "avg_time_per_sample": ratio(seconds, count),
        "nfe_per_token": ratio(nfe, tokens),
        "tpf": tpf,
        "last_batch_tpf": tpf,
        "aggregate_tpf": ratio(tokens, nfe),
        "e2e_total_time_s": sum(each.seconds for each in responses),
        "e2e_throughput_tok_s": ratio(tokens, seconds),
        "decode_throughput_tok_s": ratio(sum(each.filled for each in responses), seconds),
        "avg_e2e_tps": mean_ratio((each.tokens, each.seconds) for each in responses),
        "avg_decode_tps": mean_ratio((each.filled, each.seconds) for each in responses),
        "timestamp": time.strftime("%Y-%m-%d %H:%M:%S"),
    }
    store.write_record(folder / "diffulex_stats.json", stats)
    for name in _RESPONSE_FILES:
        store.write_whole(folder / name, json.dumps([each.text for each in responses], indent=2) + "\n")


def write_run_files(folder: Path) -> None:
    """Beside a finished run's own files. Failed samples are left out, as they are from the summary."""
    summary = store.read_record(folder / store.SUMMARY)
    samples = [sample for sample in store.read_lines(folder / store.SAMPLES) if sample["error"] is None]
    responses = [
        Response(each["response"], len(each["token_ids"]), each["filled"], each["nfe"], each["seconds"])
        for sample in samples
        for each in sample["requests"]
        if "token_ids" in each
    ]
    write_responses(folder, responses, summary["seconds"])

    stamp, results = time.strftime("%Y-%m-%dT%H-%M-%S"), {}
    for name, task in summary["tasks"].items():
        own = [sample for sample in samples if sample["task"] == name]
        logged = (_as_lm_eval_logs(sample, task["metric"].rpartition(",")[2]) for sample in own)
        store.write_lines(folder / f"samples_{name}_{stamp}.jsonl", logged)
        results[name] = {"alias": name, **task["metrics"]}
        if task["accuracy"] is not None and len(own) > 1:
            error = stdev(sample["score"] for sample in own) / math.sqrt(len(own))
            results[name][task["metric"].replace(",", "_stderr,", 1)] = error
    counts = {name: {"effective": task["samples"]} for name, task in summary["tasks"].items()}
    store.write_record(folder / f"results_{stamp}.json", {"format": FORMAT, "results": results, "n-samples": counts})


def _as_lm_eval_logs(sample: Record, filter_name: str) -> Record:
    requests, suffix = sample["requests"], f",{filter_name}"
    replies = [r["response"] if "response" in r else [r["loglikelihood"], r["is_greedy"]] for r in requests]
    return {
        "format": FORMAT,
        **{key: sample[key] for key in ("doc_id", "doc", "target")},
        "arguments": {"gen_args_0": {"arg_0": sample["prompt"]}},
        "resps": [[reply] for reply in replies],
        "filtered_resps": [sample["answer"]],
        "filter": filter_name,
        **{key.removesuffix(suffix): value for key, value in sample["metrics"].items() if key.endswith(suffix)},
    }
