"""The original Diffulex's figures and shapes for a result, which `Outputs` has as members.

Here a prompt is computed in its request's first denoising forward. So every forward counts as decoding, and there are
no figures for prefill alone.
"""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from diffulex.contract.outputs import Output

_REASONS = {"eos": "eos_token_generated", "max_nfe": "max_nfe_reached", "repetition": "max_repetition_run_reached"}
_FLAGS = (*_REASONS.values(), "max_new_tokens_reached", "max_model_len_reached")


def completion_reason(finish_reason: str | None, at_max_tokens: bool) -> str | None:
    """The original's name for a finish reason. Those that it never had keep ours."""
    if finish_reason == "length":
        return "max_new_tokens_reached" if at_max_tokens else "max_model_len_reached"
    return finish_reason and _REASONS.get(finish_reason, finish_reason)


def ratio(amount: float, per: float) -> float:
    return amount / per if per else 0.0


def mean_ratio(pairs: Iterable[tuple[float, float]]) -> float:
    """The mean over the requests that have something to count."""
    return fmean([amount / per for amount, per in pairs if amount and per] or [0.0])


@dataclass(frozen=True)
class Trajectory:
    req_id: int
    """The index of the prompt."""
    token_ids: list[int]
    text: str
    full_token_ids: list[int]
    full_text: str
    completion_reason: str | None
    eos_token_generated: bool
    max_new_tokens_reached: bool
    max_model_len_reached: bool
    max_nfe_reached: bool
    max_repetition_run_reached: bool
    is_truncated: bool
    """Any of the five above, the EOS included."""

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("full_")}


class OriginalOutputs(list["Output"]):
    """The members of its `GenerationOutputs`."""

    seconds: float
    _decode: Callable[[list[int]], str]

    @property
    def total_time(self) -> float:
        return self.seconds

    @property
    def total_generated_tokens(self) -> int:
        return sum(len(output.full_response) for output in self)

    @property
    def throughput(self) -> float:
        return ratio(self.total_generated_tokens, self.seconds)

    decode_time, decode_tokens, decode_throughput = total_time, total_generated_tokens, throughput

    @property
    def e2e_throughput(self) -> float:
        return ratio(sum(len(output.token_ids) for output in self), self.seconds)

    @property
    def e2e_total_time(self) -> float:
        """Each request is charged all of a step's time, so under batching this exceeds the wall time."""
        return sum(output.seconds for output in self)

    @property
    def avg_e2e_tps(self) -> float:
        return mean_ratio((len(output.token_ids), output.seconds) for output in self)

    @property
    def avg_decode_tps(self) -> float:
        return mean_ratio((len(output.full_response), output.seconds) for output in self)

    @property
    def trajectories(self) -> list[Trajectory]:
        found = []
        for index, output in enumerate(self):
            full, reason = output.full_response, output.completion_reason
            flags = {flag: flag == reason for flag in _FLAGS} | {"is_truncated": reason in _FLAGS}
            found.append(Trajectory(index, output.token_ids, output.text, full, self._decode(full), reason, **flags))
        return found

    def to_benchmark_format(self) -> list[dict[str, Any]]:
        return [
            {"text": it.text, "full_text": self._decode(it.full_response), "token_ids": it.token_ids, "nfe": it.nfe}
            for it in self
        ]

    def request_metrics(self, index: int) -> dict[str, float]:
        output = self[index]
        visible, filled = len(output.token_ids), len(output.full_response)
        return {
            "tokens": visible,
            "decode_tokens": filled,
            "decode_steps": output.nfe,
            "tpf": ratio(filled, output.nfe),
            "e2e_tps": ratio(visible, output.seconds),
            "decode_tps": ratio(filled, output.seconds),
        }

    def log_summary(self) -> None:
        """Print to standard error, as the original's logger does."""
        tokens, nfe = sum(len(output.token_ids) for output in self), sum(output.nfe for output in self)
        print(
            f"{len(self)} requests: {tokens} tokens in {nfe} forwards and {self.seconds:.2f} s, which is "
            f"{ratio(tokens, nfe):.2f} per forward and {self.e2e_throughput:.1f} per second.",
            file=sys.stderr,
        )
