"""The lm-eval model "diffulex", with the original's `model_args`."""

import base64
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from diffulex.api import Diffulex
from diffulex.bench.adapter import DiffulexLM
from diffulex.bench.config.settings import EvalOptions
from diffulex.bench.runs.original import Response, write_responses
from diffulex.bench.tasks.queries import Query
from diffulex.compat.configs import eval_options
from diffulex.compat.options import Translation, flattened, report_ignored
from diffulex.contract.errors import UsageError
from diffulex.contract.outputs import Output
from diffulex.contract.params import LOGIT_CONTROLS

_ENCODED = "b64json:"
_GENERATION = (
    *("max_tokens", "temperature", "top_p", "top_k", "max_nfe", "max_repetition_run", "ignore_eos"),
    *("add_bos_token", "extra_bos_token", *LOGIT_CONTROLS),
    *("chat_template_kwargs", "prefer_task_settings", "seed", "mc_num", "think_end_token"),
)
_FROM_LM_EVAL = ("batch_size", "max_batch_size")
_IGNORED = ("max_length", "trust_remote_code", "wait_ready")


class OriginalLM(DiffulexLM):
    def __init__(self, pretrained: str | None = None, save_dir: str | None = None, **model_args: Any) -> None:
        if not pretrained:
            raise UsageError("model_args needs pretrained=MODEL.")
        args = {key: _decoded(key, value) for key, value in model_args.items() if key not in _FROM_LM_EVAL}
        if "max_new_tokens" in args:
            args["max_tokens"] = args.pop("max_new_tokens")
        generation = eval_options({key: args.pop(key) for key in _GENERATION if key in args})
        EvalOptions(**generation)  # checked before the weights are loaded
        placed = args.get("device_ids") or args.get("device_start")
        unusable = {
            # lm-eval's command line always passes one, by default cuda:0.
            "device": str(args.get("device")).startswith("cuda") and (placed or not torch.cuda.is_available()),
            "dtype": args.get("dtype") == "auto",
        }
        ignored = [key for key in args if key in _IGNORED or unusable.get(key)]
        engine = flattened({key: args[key] for key in args if key not in ignored})
        translation = Translation(str(pretrained), engine, beside=(*_GENERATION, "max_new_tokens", "save_dir"))
        report_ignored([*ignored, *translation.ignored])
        self._folder = Path(save_dir).expanduser() if save_dir else None
        if self._folder:
            self._folder.mkdir(parents=True, exist_ok=True)
        self._responses: list[Response] = []
        self._generating = 0.0
        super().__init__(Diffulex(str(pretrained), **translation.options), **generation)

    def stream(self, queries: Sequence[Query]) -> Iterator[tuple[Query, Output]]:
        ended, before = {}, self.seconds
        for query, output in super().stream(queries):
            ended[query] = output
            yield query, output
        if self._folder and all(query.generates for query in queries):
            for query in queries:
                output = ended[query]
                counts = len(output.token_ids), len(output.full_response), output.nfe, output.seconds
                self._responses.append(Response(self.translator.response(query, output), *counts))
            self._generating += self.seconds - before
            write_responses(self._folder, self._responses, self._generating)


def _decoded(key: str, value: Any) -> Any:
    """A value with commas can't stand in `model_args` as it is."""
    if not (isinstance(value, str) and value.startswith(_ENCODED)):
        return value
    try:
        return json.loads(base64.urlsafe_b64decode(value.removeprefix(_ENCODED) + "=="))
    except ValueError:
        raise UsageError(f"{key} starts with {_ENCODED}, but the rest is not JSON in URL-safe base64.") from None
