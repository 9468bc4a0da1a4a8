"""What a benchmark run is asked to do."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

from omegaconf.errors import OmegaConfBaseException

from diffulex.config import Config, resolve_config
from diffulex.contract.engine_options import EngineOptions
from diffulex.contract.errors import DiffulexWarning, UsageError, unknown
from diffulex.contract.options import Checked, option, options_of
from diffulex.profiler import ProfilerOptions

COMMAND_LINE = "command line"

# These say where results go, and have no bearing on them.
OUTPUT_OPTIONS = ("output_dir", "use_run_subdirectory", "save_results", "original_files", "resume")


@dataclass(frozen=True, kw_only=True)
class EvalOptions(Checked):
    """The `eval:` section."""

    dataset_name: str = option("gsm8k", "Names of lm-eval tasks or groups, with commas between them.")
    dataset_data_files: str | None = option(None, "Local data: one file, or a folder of the data set's splits.")
    dataset_columns: Mapping[str, str | int] | None = option(
        None, "For a field of the task, your column that holds it."
    )
    allow_faulty_data: bool = option(False, "Only warn of local rows that can't be scored, as for the Hub's.")
    dataset_limit: int | None = option(None, "Run only this many documents of each task, from the first.", low=1)
    include_path: str | None = option(None, "A folder of your own lm-eval task files.")
    metric: str | None = option(None, "What counts as accuracy, as METRIC, FILTER or METRIC,FILTER.")
    confirm_run_unsafe_code: bool = option(False, "Let a task run generated code on this machine.")

    num_fewshot: int | None = option(None, "Solved examples in each prompt. By default the task's number.", low=0)
    apply_chat_template: bool = option(False, "Put each prompt in the tokenizer's chat template.")
    chat_template_kwargs: Mapping[str, Any] | None = option(None, "Variables for the chat template.")
    fewshot_as_multiturn: bool = option(True, "In a chat template, give each example its own turns.")
    system_instruction: str | None = option(None, "Text to put before each prompt.")
    add_bos_token: bool | None = option(None, "Start with the BOS token. By default as the tokenizer or template does.")
    extra_bos_token: bool = option(False, "Put one more BOS before each prompt, as D2F's script does for LLaDA.")

    repeats: int = option(1, "Answers for each question, which give pass@k and a majority vote.", low=1)
    max_tokens: int | None = option(None, "Most tokens of an answer. By default the task's limit, or 256.", low=1)
    temperature: float | None = option(None, "0 decodes greedily. By default the task's, or 0.", low=0)
    top_p: float | None = option(None, "By default the task's.", low=0, high=1)
    top_k: int | None = option(None, "By default the task's.", low=0)
    prefer_task_settings: bool = option(False, "Use the four settings above only where the task has none of its own.")
    until: Sequence[str] | str | None = option(None, "Stop strings, in place of the task's. An empty list is none.")
    max_nfe: int | None = option(None, "Stop an answer after this many steps of the strategy.", low=1)
    max_repetition_run: int | None = option(None, "Stop an answer on this many equal tokens in a row.", low=1)
    ignore_eos: bool = option(False, "Treat the EOS as an ordinary token.")
    stop_token_ids: Sequence[int] | None = option(None, "An answer ends before these ids.")
    min_tokens: int | None = option(None, "Draw no end token at an answer's first so many positions.", low=0)
    logit_bias: Mapping[int, float] | None = option(None, "Add to these ids' logits, up to 100 either way.")
    allowed_token_ids: Sequence[int] | None = option(None, "Draw only these ids.")
    structured_outputs: Mapping[str, Any] | None = option(
        None, "A `regex`, a `json` schema or a `choice` for every answer, in place of the task's."
    )
    think_end_token: str | None = option(None, "Score only what follows this text, or this token id.")
    seed: int = option(1234, "Seed of the few-shot examples, and of each document's draws.")
    mc_num: int = option(128, "Most maskings of a block for a diffusion model's log-likelihood.", low=1)

    trace: bool = option(False, "Store when and why each token was written, for --explain.")
    compare_exact: bool = option(False, "Record how far each step is from the exact forward. No token changes.")
    output_dir: str = option("benchmark_results", "Where each run gets its folder.")
    use_run_subdirectory: bool = option(True, "If false, the run is written into output_dir itself.")
    save_results: bool = option(True, "If false, only the table is printed.")
    original_files: bool = option(False, "Also write the original Diffulex's result files.")
    resume: str | None = option(None, "The folder of a run or a sweep to complete.")

    def __post_init__(self) -> None:
        if type(self.think_end_token) is int:
            object.__setattr__(self, "think_end_token", str(self.think_end_token))
        super().__post_init__()
        if self.dataset_columns and not self.dataset_data_files:
            message = "dataset_columns names the columns of eval.dataset_data_files, which is not set."
            raise UsageError(message, field="dataset_columns")
        if not self.task_names:
            raise UsageError("dataset_name names no task.", field="dataset_name")

    @property
    def task_names(self) -> list[str]:
        return list(dict.fromkeys(name.strip() for name in self.dataset_name.split(",") if name.strip()))


@dataclass(frozen=True)
class Placement:
    """From the `hydra:` section."""

    folder: str | None = None
    """The run's or the sweep's own folder, in place of a new one below eval.output_dir."""
    folder_key: str = "hydra.run.dir"
    subfolder: str | None = None
    """The point's folder within the sweep's."""
    launcher: Mapping[str, Any] | None = None
    """The settings of a launcher plug-in, or None to run in this process."""
    written: Mapping[str, Any] | None = None
    """The whole section, unresolved."""


@dataclass(frozen=True, kw_only=True)
class BenchConfig:
    """One run, composed but not yet checked against its checkpoint."""

    model: str
    engine: Mapping[str, Any]
    """Keyword arguments for `Diffulex`."""
    eval: EvalOptions
    origins: Mapping[str, str] = field(default_factory=dict)
    """For keys such as "engine.block_size", where the value was written."""
    swept: Mapping[str, Any] = field(default_factory=dict)
    """In a sweep, the overrides that set this point apart. An option that its strategy lacks is not among them."""
    warnings: tuple[str, ...] = ()
    profiler: ProfilerOptions | None = None
    placement: Placement = Placement()
    published: Mapping[str, Any] | None = None
    """The config's published score, and how this run differs from the one that gave it."""

    @classmethod
    def of(cls, engine: Mapping[str, Any], evaluation: Mapping[str, Any], origins: Mapping[str, str]) -> Self:
        """From the two sections in this project's own keys. `engine` holds `model_path` as well."""
        options, declared = dict(engine), options_of(EvalOptions)
        model = options.pop("model_path", None)
        try:
            if not isinstance(model, str):
                hint = " Rename engine.model." if "model" in options else ""
                message = f"engine.model_path must be a Hub id, a folder or 'demo', not {model!r}.{hint}"
                raise UsageError(message, field="model_path")
            for key in evaluation:
                if key not in declared:
                    raise unknown("eval option", key, declared)
            return cls(model=model, engine=options, eval=EvalOptions(**evaluation), origins=dict(origins))
        except UsageError as error:
            raise located(error, origins) from None


def strategy_options_in(engine: Mapping[str, Any]) -> list[str]:
    return [name for name in engine if name not in ("model_path", "decoding_strategy", *options_of(EngineOptions))]


def effective_engine(model: str, options: Mapping[str, Any], origins: Mapping[str, str]) -> Config:
    """An early look at what the checkpoint makes of the options. The warnings come when the run is planned."""
    with warnings.catch_warnings(action="ignore", category=DiffulexWarning):
        try:
            return resolve_config(model, options, local=False)
        except UsageError as error:
            raise located(error, origins) from None


def with_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A stored run's settings by dotted key, with the options that have been added since at their defaults."""
    sections = {"engine": options_of(EngineOptions), "eval": options_of(EvalOptions)}
    defaults = {f"{section}.{name}": each.default for section in sections for name, each in sections[section].items()}
    return {**settings, **{key: default for key, default in defaults.items() if key not in settings}}


def origin_of(key: str, origins: Mapping[str, str]) -> str | None:
    """That of the key, or of the nearest mapping around it. What the command line set is there as a whole."""
    parts = key.partition("[")[0].split(".")
    around = [origins.get(".".join(parts[:end])) for end in range(len(parts), 0, -1)]
    return COMMAND_LINE if COMMAND_LINE in around else next(filter(None, around), None)


@contextmanager
def blamed(origins: Mapping[str, str]) -> Iterator[None]:
    """Leads an error of OmegaConf's with the file, the line and the key at fault."""
    try:
        yield
    except OmegaConfBaseException as error:
        key, message = getattr(error, "full_key", None) or "", str(error).strip().splitlines()[0].removesuffix(".")
        origin = origin_of(key, origins)
        parts = [None if origin == COMMAND_LINE else origin, key, message]
        raise UsageError(": ".join(filter(None, parts)) + ".") from None


def located(error: UsageError, origins: Mapping[str, str]) -> UsageError:
    """The same error, led by the file and line of the setting at fault."""
    places = {key.partition(".")[2]: origin for key, origin in origins.items()}
    origin = places.get(error.field, COMMAND_LINE) if error.field else COMMAND_LINE
    return error if origin == COMMAND_LINE else UsageError(f"{origin}: {error}", field=error.field)
