"""What the engine gives back."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from diffulex.contract import original
from diffulex.contract.sequence import Sample, Write

if TYPE_CHECKING:
    from torch import Tensor

FinishReason = Literal["eos", "length", "stop", "max_nfe", "repetition", "aborted", "error"]


class Divergence(NamedTuple):
    """How far one step's forward was from the exact one, over the positions that it predicted."""

    step: int
    """The strategy's step, counted from 1."""
    kl: float
    """The mean KL divergence of the exact distribution from the step's, in nats."""
    agreement: float
    """The share of the positions whose likeliest token is the same."""


@dataclass(eq=False)
class Activations:
    """What the model computed for one request in one step. Tensors are float32, on the CPU."""

    step: int
    """The strategy's step, counted from 1."""
    positions: list[int]
    """The position of each row, in rising order and counted from the first prompt token."""
    input_ids: list[int]
    """What each position from 0 on was last fed, masks included. There is one for each key."""
    hidden_states: "dict[int, Tensor]"
    """For each index of `output_hidden_states`, [rows, hidden size]."""
    attentions: "dict[int, Tensor]"
    """For each index of `output_attentions`, [heads, rows, keys]. A key that a row can't see has 0."""


@dataclass
class Output:
    """One request's answer. While the request runs, `text` and `token_ids` only ever grow."""

    req_id: int
    """As `add_request` gave it."""
    prompt_tokens: int
    """The length of the prompt."""
    text: str = ""
    """Cut before the EOS or a stop string. Special tokens are kept."""
    token_ids: list[int] = field(default_factory=list)
    """Cut before the EOS. After a stop string, the tokens that `text` comes from."""
    finish_reason: FinishReason | None = None
    """"eos", "length", "stop", "max_nfe", "repetition", "aborted" or "error". None while the request runs."""
    error: str | None = None
    """The cause, if `finish_reason` is "error"."""
    nfe: int = 0
    """The request's forwards that predicted something."""
    preemptions: int = 0
    """How often its pages were taken away."""
    max_tokens: int = field(default=0, repr=False)
    """As requested. A request that ends with "length" short of it has met `max_model_len`."""
    positions_computed: int = field(default=0, repr=False)
    """The rows that the model ran for it, rebuilds included. One that skips layers counts in part."""
    cached_tokens: int = field(default=0, repr=False)
    """Positions whose K/V came from the prefix cache before the first forward."""
    draft_ids: list[int | None] = field(default_factory=list, repr=False)
    """The generated positions after `token_ids`, which may yet change or be cut. None is a mask."""
    new_tokens: int = field(default=0, repr=False)
    """Positions that the latest step filled."""
    trace: list[Write] | None = field(default=None, repr=False)
    """Every write in order, under `SamplingParams(trace=True)`."""
    result: Any = field(default=None, repr=False)
    """What the strategy passed to `Sequence.finish`."""
    seconds: float = field(default=0.0, repr=False, compare=False)
    """The time of the steps that this request took part in."""
    steps: int = field(default=0, repr=False)
    """The strategy's steps. They equal `nfe`, except that under speculation one forward can serve several."""
    samples: list[Sample] | None = field(default=None, repr=False)
    """Under `SamplingParams.logprobs`, one for each of `completion_ids`."""
    tail: list[Sample | None] | None = field(default=None, repr=False)
    """With `samples`, once it has ended: the rest of the last block, past the EOS and `max_tokens`. None is a mask."""
    gapped_prompt: list[int | None] | None = field(default=None, repr=False)
    """If the request has holes or a suffix, all of its ids, with None for each position of the answer."""
    activations: list[Activations] | None = field(default=None, repr=False, compare=False)
    """Under `output_hidden_states` or `output_attentions`, once it has ended: one for each step."""
    divergences: list[Divergence] | None = field(default=None, repr=False, compare=False)
    """Under `compare_exact`, one for each step."""
    counters: dict[str, float] = field(default_factory=dict, repr=False)
    """What the strategy counted with `Sequence.count`."""
    message: dict[str, Any] | None = field(default=None, repr=False, compare=False)
    """From `chat`, the reply in OpenAI's shape: `role`, `content`, and `reasoning_content` and `tool_calls` if any."""

    @property
    def completion_ids(self) -> list[int]:
        """`token_ids`, and the EOS if one ended it."""
        has_eos = self.finish_reason == "eos" and self.result is None
        return self.token_ids + [token for token in self.draft_ids[:has_eos] if token is not None]

    @property
    def step_map(self) -> list[int] | None:
        """For each of `completion_ids`, the strategy's step that wrote it last, counted from 1."""
        return self._column("step")

    @property
    def logprobs(self) -> list[float] | None:
        """For each of `completion_ids`, its log-probability in that step, tempered but not filtered."""
        return self._column("logprob")

    @property
    def entropies(self) -> list[float] | None:
        """For each of `completion_ids`, the entropy of the distribution that it came from, in nats."""
        return self._column("entropy")

    @property
    def top_logprobs(self) -> list[dict[int, float]] | None:
        """For each of `completion_ids`, that distribution's best tokens with their log-probabilities, best first."""
        return self._column("top_logprobs")

    @property
    def is_finished(self) -> bool:
        """Whether the request has ended, for any reason."""
        return self.finish_reason is not None

    @property
    def full_response(self) -> list[int]:
        """Every generated position that is filled, the EOS and what follows it included."""
        return self.token_ids + [token for token in self.draft_ids if token is not None]

    @property
    def truncated_response(self) -> list[int]:
        """The original Diffulex's name for `token_ids`."""
        return self.token_ids

    @property
    def completion_reason(self) -> str | None:
        """`finish_reason` in the original Diffulex's words."""
        return original.completion_reason(self.finish_reason, len(self.token_ids) == self.max_tokens)

    def _column(self, name: str) -> list[Any] | None:
        return None if self.samples is None else [getattr(sample, name) for sample in self.samples]


class Outputs(original.OriginalOutputs):
    """The answers of one `generate` call, in prompt order. With `n`, a prompt's answers follow each other."""

    def __init__(self, outputs: Iterable[Output], seconds: float, decode: Callable[[list[int]], str]) -> None:
        super().__init__(outputs)
        self.seconds = seconds
        """Wall time of the call."""
        self._decode = decode

    @property
    def tpf(self) -> float:
        """Visible tokens per predicting forward, both summed over the requests."""
        return sum(len(output.token_ids) for output in self) / max(1, sum(output.nfe for output in self))

    @property
    def tokens_per_second(self) -> float:
        """Visible tokens over wall time."""
        return sum(len(output.token_ids) for output in self) / self.seconds


@dataclass
class Stats:
    """The engine's load now, and its totals since it started."""

    running: int = 0
    """Requests that are admitted."""
    waiting: int = 0
    """Requests that are queued, the preempted among them."""
    num_pages: int = 0
    """The size of the K/V pool."""
    pages_in_use: int = 0
    """Held by requests. Idle prefix pages are not among them."""
    pages_idle: int = 0
    """Prefix pages that no request holds. They are given up when pages run short."""
    finished: int = 0
    """Requests that have ended, for any reason."""
    steps: int = 0
    """Forwards of the model, each over a whole batch."""
    nfe: int = 0
    """Summed over requests."""
    tokens: int = 0
    """Visible tokens."""
    positions_computed: int = 0
    """Rows that the model ran."""
    cached_tokens: int = 0
    """Positions whose K/V came from the prefix cache."""
    preemptions: int = 0
    """How often a request's pages were taken away."""
    kernels: dict[str, str] = field(default_factory=dict)
    """Under `tune_kernels`, the kernel that the device chose for each op and range of rows."""

    def count(self, output: Output) -> None:
        self.nfe += output.nfe
        self.tokens += len(output.token_ids)
        self.positions_computed += output.positions_computed
        self.cached_tokens += output.cached_tokens
        self.preemptions += output.preemptions
