"""Working out everything about a checkpoint that needs none of its weights."""

import dataclasses
import posixpath
import re
from pathlib import Path

from diffulex.contract.engine_options import DType, EngineOptions
from diffulex.contract.errors import UsageError, warn
from diffulex.loading.adapter import ADAPTER_CONFIG, adapted_architecture, inspect_adapter
from diffulex.loading.checkpoint import has_weights
from diffulex.loading.files import read_config
from diffulex.loading.hub import fetch, locate, short_name
from diffulex.loading.schemes import read_scheme
from diffulex.loading.special_tokens import resolve_mask, resolve_stops
from diffulex.loading.tokenizer import TOKENIZER_FILES, read_tokenizer
from diffulex.models.architecture import Architecture
from diffulex.models.config_file import ConfigFile
from diffulex.models.config_keys import check_unread
from diffulex.models.families import check_autoregressive, detect_family, family_named
from diffulex.models.family import Family
from diffulex.models.inspected import AdapterInfo, Location, ModelInfo
from diffulex.models.torch_module import ModuleArchitecture
from diffulex.plugins import registry

_DTYPES: dict[str, DType] = {"float32": "float32", "float16": "float16"}


def inspect_model(model: str, options: EngineOptions) -> ModelInfo:
    """`model` is a Hub id, a folder, or "demo"."""
    named = None if options.model_name is None else family_named(options.model_name)
    location, adapter = _model_and_adapter(model, options)
    require(location, "config.json", "a checkpoint")
    config = read_config(location.folder / "config.json")
    generation = read_config(location.folder / "generation_config.json", optional=True)
    if (scheme := read_scheme(location.folder)) and options.quantization:
        problem = f"{location.name} is quantised already ({scheme.name}), and loads without the option quantization."
        raise UsageError(problem, field="quantization")
    family = named or detect_family(config)
    if named is None:
        check_autoregressive(family, config, generation)
    architecture, draft = family.architecture(config), _draft_adapter(location, family, adapter)
    info = describe(model, location, config, generation, family, architecture, None if draft else adapter, options)
    check_unread(config, family.name, family.inert_keys)
    return dataclasses.replace(info, adapter=draft or adapter, has_draft_adapter=draft is not None, scheme=scheme)


def describe(
    model: str,
    location: Location,
    config: ConfigFile,
    generation: ConfigFile,
    family: Family,
    architecture: Architecture,
    adapter: AdapterInfo | None,
    options: EngineOptions,
) -> ModelInfo:
    offers = None
    if isinstance(architecture, ModuleArchitecture):
        refuse_options(options, "lora_path", "quantization", "quantize_activations", "kv_cache_dtype")
        offers = architecture.offers
    architecture.check_tensor_parallel(options.tensor_parallel_size)
    usual_block = {} if family.block_size is None else {"block_size": family.block_size}
    strategy_defaults = usual_block | family.strategy_defaults(config, generation)

    tokenizer_location = _tokenizer_location(location, adapter, options.tokenizer_path)
    tokenizer = read_tokenizer(tokenizer_location, family.auto_tokenizer)
    # Added tokens may leave a gap in the ids, which the tokenizer's length doesn't count.
    num_tokens = max(len(tokenizer), max(tokenizer.added_tokens_decoder, default=0) + 1)
    if adapter:
        check_base(adapter, location, config)
        architecture = adapted_architecture(architecture, adapter)
    strategies = (*(s for key, s in family.keyed_strategies if key in config), *_trained_strategies(family, adapter))

    self_conditioned = architecture.sandwich is not None
    if not self_conditioned:
        mask, mask_origin = resolve_mask(options.mask_token_id, config, tokenizer, family, architecture.vocab_size)
    elif options.mask_token_id is None:
        mask, mask_origin = None, "the model has no mask"
    else:
        raise UsageError(
            f"mask_token_id doesn't apply to {family.name}, which has no mask token.", field="mask_token_id"
        )

    return ModelInfo(
        name=model,
        family=family.name,
        alignment=family.alignment,
        also_shifted=family.also_shifted,
        routing_block=architecture.routing_block(),
        self_conditioned=self_conditioned,
        hidden_size=architecture.hidden_size,
        vocab_size=architecture.vocab_size,
        num_tokens=min(num_tokens, architecture.vocab_size),
        mask_token_id=mask,
        stop_ids=resolve_stops(config, generation, tokenizer, family),
        max_positions=architecture.context_length(),
        dtype=_DTYPES.get(config.text("dtype", config.text("torch_dtype", "")), "bfloat16"),
        default_strategy=strategies[0],
        trained_for=frozenset(strategies),
        strategy_defaults=strategy_defaults,
        origins={
            "model_name": "the model_name option" if options.model_name else "config.json",
            "mask_token_id": mask_origin,
        },
        architecture=architecture,
        location=location,
        tokenizer_location=tokenizer_location,
        adapter=adapter,
        stop_texts=family.stop_texts,
        offers=offers,
        code=registry.code_of(family.name),
        auto_tokenizer=family.auto_tokenizer,
    )


def _model_and_adapter(model: str, options: EngineOptions) -> tuple[Location, AdapterInfo | None]:
    """A trainer's output may be given as the model, even where it is an adapter. Then its config names the base."""
    location = locate(model, "model", options.revision)
    has_adapter = location.holds([ADAPTER_CONFIG])
    if has_adapter and not has_weights(location):
        if options.lora_path is not None:
            raise UsageError(f"{model} is an adapter, and so is lora_path. Give the base model and one adapter.")
        adapter = inspect_adapter(location)
        return _base_of(adapter), adapter
    if options.lora_path is not None:
        lora = location if options.lora_path == model else locate(options.lora_path, "adapter")
        require(lora, ADAPTER_CONFIG, "an adapter")
        return location, inspect_adapter(lora)
    if has_adapter and location.revision is None:
        warn(f"{model} holds an adapter, which is applied, as in transformers. Move it out if the weights include it.")
        return location, inspect_adapter(location)
    if has_adapter:  # On the Hub, transformers never puts it on these weights, which are usually merged ones.
        warn(f"{model} holds an adapter beside its weights. It is applied only if you give it as lora_path too.")
    return location, None


def _draft_adapter(model: Location, family: Family, given: AdapterInfo | None) -> AdapterInfo | None:
    """The checkpoint's own unless the user gave an adapter, which may be a copy of that one."""
    if family.draft_adapter is None:
        return None
    if given is not None:
        return given if short_name(given.location.name) == family.draft_adapter else None
    config = f"{family.draft_adapter}/{ADAPTER_CONFIG}"
    if not (fetch(model, [config], optional=True) / config).exists():
        return None
    return inspect_adapter(locate(posixpath.join(model.name, family.draft_adapter), "adapter", model.revision))


def _base_of(adapter: AdapterInfo) -> Location:
    name, advice = adapter.base_name or "", "Give its base model, and the adapter as lora_path."
    is_folder = bool(name) and (name == "demo" or Path(name).expanduser().is_dir())
    if not is_folder and "/" not in name:
        raise UsageError(f"{adapter.location.name} is an adapter, and doesn't say where its base is. {advice}")
    try:
        return locate(name, "model", None if is_folder else adapter.settings.get("revision"))
    except UsageError as error:
        raise UsageError(f"{adapter.location.name} is an adapter for {name}. {advice} {error}") from None


def _tokenizer_location(model: Location, adapter: AdapterInfo | None, given: str | None) -> Location:
    """A trainer saves the tokenizer that it trained with beside the adapter."""
    if given is not None:
        return model if given == model.name else locate(given, "tokenizer")
    return adapter.location if adapter and adapter.location.holds(TOKENIZER_FILES) else model


def refuse_options(options: EngineOptions, *names: str) -> None:
    for name in names:
        if getattr(options, name) != getattr(EngineOptions(), name):
            raise UsageError(f"{name} doesn't apply to a model that runs as a torch module.", field=name)


def require(location: Location, file: str, kind: str) -> None:
    if not (location.folder / file).exists():
        folders = {*location.folder.glob("checkpoint-*"), *(path.parent for path in location.folder.glob(f"*/{file}"))}
        inside = sorted((path.name for path in folders), key=lambda name: (len(name), name))
        hint = f" Give one of the folders inside it: {', '.join(inside[-5:])}." if inside else ""
        raise UsageError(f"{location.name} is not {kind}: it has no {file}.{hint}")


def _trained_strategies(family: Family, adapter: AdapterInfo | None) -> tuple[str, ...]:
    """Nothing in an adapter's files says what it was trained for, so this goes by its name."""
    if adapter is None:
        return family.strategies
    name = short_name(adapter.location.name)
    mentioned = tuple(strategy for strategy in family.adapter_strategies if strategy in name)
    return tuple(dict.fromkeys((mentioned or family.strategies) + family.adapter_strategies))


def check_base(adapter: AdapterInfo, model: Location, config: ConfigFile) -> None:
    def letters(name: str) -> str:
        return re.sub(r"[\W_]", "", short_name(name))

    if adapter.base_name is None:
        return
    # Local copies go by many names, but a name that differs at its end (Base, Instruct) is another model's.
    base = letters(adapter.base_name)
    known = [letters(name) for name in (model.name, config.text("_name_or_path", "")) if name]
    if not any(name.endswith(base) or base.endswith(name) for name in known):
        warn(f"The adapter {adapter.location.name} was made for {adapter.base_name}, but is applied to {model.name}.")
