"""The contract between a decoding strategy and the engine."""

from abc import ABC, abstractmethod
from collections import abc
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

from diffulex.contract.layers import LayerStage, Plane
from diffulex.contract.options import Checked

if TYPE_CHECKING:
    from torch import Tensor

    from diffulex.contract.facts import Need
    from diffulex.contract.sequence import Sequence

State = TypeVar("State")


@dataclass(frozen=True, kw_only=True)
class Wants:
    """What a prediction must hold besides a token and a confidence, and how they are drawn."""

    distribution: Literal["untempered", "tempered", "filtered"] = "tempered"
    """Where probabilities are read: before the temperature, after it, or after top-k and top-p as well."""
    top_p_first: bool = False
    """Apply top-p before top-k, not after it."""
    filter_greedy: bool = False
    """Apply top-k and top-p at temperature 0 too, which raises "filtered" probabilities."""
    temperature: float | None = None
    """The temperature of this forward, where it isn't the request's."""
    argmax: bool = False
    """Also give the likeliest token, which at a temperature may not be the drawn one."""
    margin: bool = False
    """Fill `Prediction.margin`."""
    entropy: bool = False
    """Fill `Prediction.entropy`."""
    top_k: int = 0
    """How many of the best tokens to list, with their probabilities."""
    logprob_of: abc.Sequence[int] | None = None
    """One token for each predicted position, to be scored on the raw logits."""
    embedding: bool = False
    """Fill `Prediction.embedding`."""
    kl: bool = False
    """Fill `Prediction.kl`. It needs the plane "outputs"."""
    verifies: bool = False
    """It checks a draft. Under a constraint each candidate follows the tokens fed before it, not other candidates."""


@dataclass(frozen=True)
class Embeds:
    """Soft inputs: one vector for each of these positions, which the model takes in place of the embedding.

    A self-conditioned model takes them as its signal, on top of the token.
    """

    positions: abc.Sequence[int]
    """Positions within the forward's span."""
    vectors: "Tensor | abc.Sequence[abc.Sequence[tuple[int, float]]]"
    """A tensor with one row of the model's hidden size for each position, or a list with a blend for each.

    A blend is a list of (token, weight), which the engine computes for a whole batch at once. It is the weighted sum
    of the tokens' embeddings, scaled so that its norm is the weighted sum of their norms. An empty one gives zeros.
    """


@dataclass(frozen=True)
class Hook:
    """Changes a step's logits before anything is drawn from them: `function(logits, *arguments)`.

    `logits` is a float32 tensor on the model's device, which the function may overwrite. It has a row for each entry of
    the plan's `predict`, and then of each branch's. The function returns all those rows, or only the plan's, in which
    case the branches get no prediction. It may return a pair, whose second is a tensor with a few values for each row.
    It must be pure: all that it depends on goes into `arguments`.
    """

    function: abc.Callable[..., "Tensor | tuple[Tensor, Tensor]"]
    """A function or a method, and not a lambda: speculation compares it with the next step's."""
    arguments: tuple[Any, ...] = ()
    """Plain data, arrays or tensors. Speculation compares them by value."""
    filters: bool = False
    """It applies the request's top-k and top-p in its own way, so the sampler doesn't."""


@dataclass(unsafe_hash=True)  # a frozen one takes eight times as long to make, and every step makes one
class Forward:
    """One pass of the model over the positions from `start` up to `end`, whose K/V it overwrites."""

    start: int
    """The first position that is computed. Those before it must have their K/V."""
    end: int
    """The position after the last one that is computed."""
    see: int | abc.Sequence[int]
    """For each position, or for all, the exclusive end of the keys that it reads. It may pass `end`."""
    predict: abc.Sequence[int] = ()
    """The positions that need a prediction. A forward without any does not count in `nfe`."""
    final: int = 0
    """After this forward, K/V below this position never change. Other requests may share them."""
    tokens: abc.Sequence[int] | None = None
    """Ids to feed in place of the sequence's own, one for each position."""
    embeds: Embeds | None = None
    """Soft inputs for some of the positions."""
    anchor: int | None = None
    """In sliding layers, the positions from here on all take the window of this one."""
    wants: Wants = Wants()
    """What the prediction must hold."""
    _: KW_ONLY
    rows: abc.Sequence[int] | None = None
    """Compute only these positions of the span, listed in rising order. The others keep their K/V."""
    position_ids: abc.Sequence[int] | None = None
    """For each position of the span, the position that RoPE takes it for."""
    hide: abc.Mapping[int, int] | None = None
    """For some positions, one key that they are blind to."""
    branches: abc.Sequence["Forward"] = ()
    """More spans for the same model call, each with its own prediction in `Prediction.branches`.

    A branch sees its own rows, and around them the K/V as this forward leaves them. Its K/V are dropped unless `apply`
    calls `Sequence.keep`. A strategy with branches must declare `Strategy.branch_rows`.
    """
    hook: Hook | None = None
    """Changes the logits of this forward and its branches."""
    adapter: bool = True
    """False runs this span without the request's adapter, if it has one. A branch says so for itself."""
    alignment: Literal["shift", "no_shift"] | None = None
    """Whether row p - 1 or row p predicts position p. By default the model's, or "shift" under `needs_shift`."""
    predict_as: abc.Sequence[int] | None = None
    """Where tokens are fed out of order: for each entry of `predict`, the position that the prediction lists it at."""
    layers: LayerStage | None = None
    """What each layer does besides: `FreshRows`, `KeptKeys` or `FoldedAttention`. It rules out branches and `final`."""

    @property
    def listed(self) -> abc.Sequence[int]:
        """The positions that its prediction holds."""
        return self.predict if self.predict_as is None else self.predict_as


class Drawn(NamedTuple):
    """One position's tempered but unfiltered distribution. A greedy request's temperature counts as 1."""

    token: int
    """The one that was drawn."""
    logprob: float
    """That of `token`."""
    entropy: float
    """In nats."""
    best: abc.Sequence[tuple[int, float]]
    """(token, log-probability), best first."""

    def logprob_of(self, token: int) -> float | None:
        """None if the token was neither drawn nor is among the best."""
        return self.logprob if token == self.token else dict(self.best).get(token)


@dataclass
class Prediction:
    """The model's answer, by position. The optional parts are empty unless `Wants` asked for them."""

    token: dict[int, int] = field(default_factory=dict)
    """The drawn token, which at temperature 0 is the likeliest. It is never the mask."""
    confidence: dict[int, float] = field(default_factory=dict)
    """The probability of `token`."""
    argmax: dict[int, int] = field(default_factory=dict)
    """The likeliest token."""
    margin: dict[int, float] = field(default_factory=dict)
    """The best probability minus the second best."""
    entropy: dict[int, float] = field(default_factory=dict)
    """In nats."""
    top_k: dict[int, list[tuple[int, float]]] = field(default_factory=dict)
    """(token, probability), best first."""
    logprob: dict[int, float] = field(default_factory=dict)
    """The log-probability of the token that `Wants.logprob_of` named."""
    embedding: "Tensor | None" = None
    """The expected input embedding, one row for each entry of `Forward.predict`, on the model's device."""
    drawn: dict[int, Drawn] = field(default_factory=dict)
    """Filled for a request that records its log-probabilities, whatever `Wants` says."""
    values: dict[int, list[float]] = field(default_factory=dict)
    """What the forward's hook returned beside the logits."""
    branches: list["Prediction"] = field(default_factory=list)
    """The prediction of each of the forward's branches."""
    kl: dict[int, float] = field(default_factory=dict)
    """The KL divergence of the position's untempered distribution from its last one, or infinity if it had none."""
    folded: list[float] = field(default_factory=list)
    """What `FoldedAttention` gave, for each position from 0 on."""


class Guessed(Prediction):
    """An earlier prediction, as speculation hands it to a copy of the request."""


@dataclass(frozen=True, kw_only=True)
class Strategy(Checked, ABC, Generic[State]):
    """A decoding algorithm. Subclasses are frozen dataclasses, and their fields are their options.

    One instance serves many requests. Whatever changes lives in the sequence and in the state.
    """

    needs_mask: ClassVar[bool] = True
    """Refuse a model that has no mask token."""
    needs_shift: ClassVar[bool] = False
    """Refuse a model whose rows don't predict the next position. One that has both alignments is read shifted."""
    drafts_with_adapter: ClassVar[bool] = False
    """It turns `Forward.adapter` off for all but its drafts, and so may use a checkpoint's draft adapter."""
    whole_blocks: ClassVar[bool] = True
    """Its spans can be whole blocks, counted from position 0. If not, refuse a model that has a `routing_block`."""
    needs_self_conditioning: ClassVar[bool] = False
    """Run on self-conditioned models, and only on those."""
    fills_holes: ClassVar[bool] = False
    """It sees what follows a gap, and so takes a `suffix` or a prompt with holes."""
    moves_tokens: ClassVar[bool] = False
    """It writes tokens at other positions than they were predicted for, and so refuses `structured_outputs`."""
    rewrites_all: ClassVar[bool] = False
    """Each step writes every filled position that it predicts, so a constraint may lay those out anew.

    Otherwise a filled position is offered only tokens that can take its token's place.
    """
    planes: ClassVar[tuple[Plane, ...]] = ()
    """What the engine is to remember on the device for each position. Their pages count towards a request's need."""
    swaps: ClassVar[bool] = False
    """Its K/V or planes can't be rebuilt from its tokens, so preemption moves them to the host's memory and back.

    `preempt` is then called only if the model has changed or a step was interrupted, and may lead to other tokens.
    """
    patience: ClassVar[int] = 2048
    """A request fails after this many forwards in a row that neither settle a position nor fill more than ever."""

    @abstractmethod
    def start(self, seq: "Sequence") -> State:
        """Prepare a new request. The state is plain, picklable data."""

    @abstractmethod
    def plan(self, seq: "Sequence", state: State) -> Forward:
        """Describe the next forward. This must change nothing, since a plan can be dropped."""

    @abstractmethod
    def apply(self, seq: "Sequence", state: State, prediction: Prediction) -> None:
        """The planned forward has run: write tokens and move on."""

    @abstractmethod
    def preempt(self, seq: "Sequence", state: State) -> None:
        """The request's K/V are gone, so the next plan must start at position 0."""

    def settled(self, seq: "Sequence", state: State) -> int:
        """Tokens below this position will not change. Streaming and stopping look no further."""
        return seq.first_masked

    def extent(self, seq: "Sequence") -> int:
        """No forward of this request ends past this position."""
        return seq.limit

    def branch_rows(self, seq: "Sequence") -> int:
        """The branches of no plan of this request have more rows in all. Their pages count towards its need."""
        return 0

    def needs(self) -> "set[Need]":
        """What its plans ask of a model that runs as a torch module, so that one which lacks it refuses them early.

        Whatever this says, such a model checks each plan too.
        """
        return set()
