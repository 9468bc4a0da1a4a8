"""What the readers of each stored file rely on, so that damage is met where the file's name is known."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, model_validator


class Shape(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)


class Model(Shape):
    name: str
    weights_hash: str
    adapter_hash: str | None
    strategy_hash: str | None
    files: dict[str, dict[str, str]] = {}


class Settings(Shape):
    model: str = Field(alias="engine.model_path")
    data: str | None = Field(alias="eval.dataset_data_files")
    tasks: str = Field(alias="eval.dataset_name")


class Published(Shape):
    accuracy: float
    source: str
    changed: list[str]
    to_follow_script: dict[str, Any]


class Run(Shape):
    model: Model
    seed: int
    data_hash: str
    prompt_hash: str
    scorers: dict[str, dict[str, str]] = {}
    published: Published | None = None
    warnings: list[str]
    resumes: int
    working_folder: str = "."
    versions: dict[str, str | None]
    hardware: dict[str, Any]
    kernels: dict[str, str] = {}
    settings: Settings
    origins: dict[str, str]


class Quality(Shape):
    samples: int
    errors: int
    accuracy: float | None
    accuracy_interval: list[float] | None = Field(min_length=2, max_length=2)
    repeats: dict[str, float] | None = None


class Group(Quality):
    members: list[str]


class Summary(Run, Quality):
    tpf: float | None
    tokens_per_second: float | None
    positions_per_token: float | None
    tokens: int
    nfe: int
    seconds: float
    counters: dict[str, float] = {}
    kl: float | None = None
    agreement: float | None = None
    tasks: dict[str, Quality]
    groups: dict[str, Group] = {}


class Request(Shape):
    nfe: int
    steps: int = 0
    positions_computed: int
    preemptions: int


class Divergence(Shape):
    step: int
    kl: float
    agreement: float


class Reply(Request):
    response: str
    token_ids: list[int]
    finish_reason: str
    counters: dict[str, float] = {}
    divergences: list[Divergence] | None = None


class Choice(Request):
    continuation: str
    loglikelihood: float | None = Field(allow_inf_nan=True)
    is_greedy: bool | None


class Verdict(Shape):
    answer: Any
    score: float | None
    metrics: dict[str, Any]
    unparsed: list[str]


_KIND = Discriminator(lambda request: "choice" if isinstance(request, dict) and "continuation" in request else "reply")
_AnyRequest = Annotated[Annotated[Reply, Tag("reply")] | Annotated[Choice, Tag("choice")], _KIND]


class Sample(Verdict):
    index: int
    task: str
    doc_hash: str
    doc: dict[str, Any]
    prompt: str
    target: Any
    response: str | None
    repeats: list[Verdict] = []
    majority: int | None = None
    error: str | None
    elapsed: float
    requests: list[_AnyRequest] = Field(min_length=1)

    @model_validator(mode="after")
    def has_a_winner(self) -> Self:
        if self.repeats and self.majority not in range(len(self.repeats)):
            raise ValueError("majority names none of the repeats")
        return self


class Trace(Shape):
    index: int
    pieces: dict[str, str]
    writes: list[dict[str, Any]]


class Point(Shape):
    folder: str
    swept: dict[str, Any]


class Sweep(Shape):
    points: list[Point] = Field(min_length=1)


class Plugin(Shape):
    target: str = Field(alias="_target_")


class Launcher(Shape):
    launcher: Plugin
