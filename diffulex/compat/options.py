"""From the original Diffulex's engine options to ours."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch

from diffulex.compat import names
from diffulex.config import resolve_config
from diffulex.contract.engine_options import EngineOptions
from diffulex.contract.errors import UsageError, unknown, warn
from diffulex.contract.options import options_of
from diffulex.loading import inspect_model
from diffulex.parallel import largest_sizes
from diffulex.plugins import registry

ORIGINAL_DEFAULT = "the original's default"

_DMAX_AS_PUBLISHED = {"token_merge_mode": "dmax_topk", "token_merge_renormalize": True, "dmax_sampler_fast_path": False}


def accept_original(model: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Options as they are, unless one of their names shows that they were written for the original."""
    strategy = options.get("decoding_strategy")
    aliased = str(strategy) in names.STRATEGY_ALIASES or str(options.get("model_name")) in names.FAMILY_ALIASES
    foreign = options.keys() & names.ALL - options_of(EngineOptions).keys()
    if not aliased and (not foreign or foreign <= _strategy_options(strategy)):
        return dict(options)
    return from_original(model, options)


def from_original(model: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments of `Diffulex` for options in the original's meaning. Ours may be among them."""
    translation = Translation(model, flattened(options))
    report_ignored(translation.ignored)
    return translation.options


def flattened(options: Mapping[str, Any]) -> dict[str, Any]:
    """Each option under one name, with the thresholds beside the rest. A flat one wins, unless it is None."""
    flat = {names.OPTION_ALIASES.get(key, key): value for key, value in options.items()}
    thresholds = flat.pop("decoding_thresholds", None) or {}
    if not isinstance(thresholds, Mapping):
        raise UsageError(f"decoding_thresholds must be a mapping, not {thresholds!r}.", field="decoding_thresholds")
    for key, value in thresholds.items():
        if key not in names.THRESHOLDS:
            raise unknown("threshold", key, names.THRESHOLDS)
        if flat.get(key) is None:
            flat[key] = value
    return flat


def report_ignored(keys: Collection[str]) -> None:
    if keys:
        warn(f"These settings of the original have no effect here: {', '.join(sorted(keys))}.")


def _strategy_options(*also: Any) -> set[str]:
    strategies = [*registry.strategy_names(), *filter(None, also)]
    return {key for name in strategies for key in options_of(registry.find_strategy(name))}


class Translation:
    """Every given option ends up in `options`, in `ignored` or in an error.

    `from_file` names the options that a config file holds. Such files spell out defaults and keep the options of other
    strategies, so their values are read as the original read them. Any other value was typed for this run, and wins.
    `beside` are the caller's own names, which a typo may have meant as well.
    """

    def __init__(
        self, model: str, given: Mapping[str, Any], from_file: Collection[str] = (), beside: Collection[str] = ()
    ) -> None:
        self.options: dict[str, Any] = {}
        self.sources: dict[str, str] = {}
        """For each of `options`, the given option that it comes from, or `ORIGINAL_DEFAULT`."""
        self.ignored: list[str] = []
        self._model, self._typed = model, given.keys() - set(from_file)
        self._left = {key: value for key, value in given.items() if value is not None}
        self._quirks = names.Quirks(**{key: self._left[key] for key in self._left if key in options_of(names.Quirks)})

        asked = self._left.get("decoding_strategy")
        asked = names.STRATEGY_ALIASES.get(str(asked), asked)
        known = {*names.ALL, *options_of(EngineOptions), *_strategy_options(asked), "decoding_strategy"}
        if stray := [key for key in given if key not in known]:
            raise unknown("option", stray[0], known.union(beside) - {*stray})

        unset = self._quirks.mask_token_id == names.UNSET_MASK_ID and "mask_token_id" not in self._typed
        if unset or "diffusion_gemma" in (asked, self._quirks.model_name):
            self._ignore("mask_token_id")
        self._adapter()
        self._family, default = self._model_family()
        self._strategy = self._choose(asked or default)
        self._set("decoding_strategy", self._strategy_for_mode(), "decoding_strategy")
        self._declared = options_of(registry.find_strategy(self.options["decoding_strategy"]))
        # For such an option None is a value, as in `accept_threshold=None`.
        optional = {key for key in self._typed if key in self._declared and self._declared[key].optional}
        self._left |= {key: None for key in optional if given[key] is None}
        self._decoding()
        self._the_rest()
        self._devices()

    def _set(self, name: str, value: Any, source: str) -> None:
        self.options[name], self.sources[name] = value, source if source in self._left else ORIGINAL_DEFAULT
        self._used(source)

    def _used(self, *keys: str) -> None:
        for key in keys:
            self._left.pop(key, None)

    def _ignore(self, key: str) -> None:
        if self._left.pop(key, None) is not None:
            self.ignored.append(key)

    def _adapter(self) -> None:
        use, path, typed = self._quirks.use_lora, self._quirks.lora_path, "lora_path" in self._typed
        if typed and (use is None or "use_lora" not in self._typed):
            use = bool(path)
        if use and not path:
            raise UsageError("use_lora is on, but lora_path is empty.", field="use_lora")
        if use:
            self._set("lora_path", path, "lora_path")
        elif path:
            warn(f"The adapter {path} is not loaded, since use_lora is off.")
        self._used("use_lora", "lora_path")

    def _model_family(self) -> tuple[str, str]:
        """The family, and the strategy for when none is asked for."""
        if (name := self._quirks.model_name) is not None:
            self._set("model_name", names.FAMILY_ALIASES.get(name, name), "model_name")
            return self.options["model_name"], "d2f"
        # The original takes a nameless model for Dream, and fails on any other. So those keep their own strategy.
        known = self._left | self.options
        needed = {key: known[key] for key in ("tokenizer_path", "lora_path", "mask_token_id") if key in known}
        info = inspect_model(self._model, EngineOptions(**needed))
        return info.family, "d2f" if info.family == "dream" else info.default_strategy

    def _choose(self, asked: Any) -> Any:
        forced = {"fast_dllm_v2": asked != "multi_bd", "diffusion_gemma": True}.get(self._family, False)
        if not forced or asked == self._family or asked not in names.STRATEGIES or "decoding_strategy" in self._typed:
            return asked
        if "decoding_strategy" in self._left:
            warn(f"As in the original, a {self._family} model gets its own strategy in place of {asked}.")
        return self._family

    def _strategy_for_mode(self) -> Any:
        mode = self._quirks.sampling_mode or ("edit" if self._quirks.model_name == "llada2dot1_mini" else "naive")
        if mode == "edit" and self._strategy in ("d2f", "fast_dllm_v2"):
            raise UsageError(
                f"sampling_mode edit needs the strategy multi_bd or dmax, not {self._strategy}.", field="sampling_mode"
            )
        if mode == "naive" or self._strategy in ("multi_bd", "dmax", "edit"):
            self._used("sampling_mode")
        return "edit" if mode == "edit" and self._strategy == "multi_bd" else self._strategy

    def _decoding(self) -> None:
        if self._strategy not in names.STRATEGIES:
            return
        quirks, strategy = self._quirks, self.options["decoding_strategy"]
        for name, value in names.DEFAULTS.items():
            if name in self._declared:
                self._set(name, value, ORIGINAL_DEFAULT)
        for theirs, ours in names.RENAMED.items():
            if theirs in self._left and ours in self._declared:
                self._set(ours, self._left[theirs], theirs)
        if strategy in ("edit", "dmax"):
            self._require(strategy, "buffer_size", 1)
        if strategy == "edit":
            if "penalty_lambda" in self._left:
                self._set("penalty_lambda", quirks.penalty_lambda, "penalty_lambda")
        elif strategy == "dmax":
            for name, value in _DMAX_AS_PUBLISHED.items():
                self._require(strategy, name, value)
            if not quirks.token_merge_weight:  # any other weight leaves this blend as it is
                self._require(strategy, "token_merge_weight", 1)
        elif strategy == "fast_dllm_v2":
            if "sub_block_size" in self._left:
                raise UsageError(
                    "sub_block_size can't be mixed with the original's settings. There, block_size is the sub-block, "
                    "and a block is buffer_size of them.",
                    field="sub_block_size",
                )
            self._set("sub_block_size", quirks.block_size, "block_size")
            self._set("block_size", quirks.block_size * quirks.buffer_size, "buffer_size")
        elif strategy == "d2f" and quirks.token_stability_threshold:
            self._used("add_block_threshold")
            self._set("add_block_threshold", 1.0, "token_stability_threshold")
        elif strategy == "diffusion_gemma" and (steps := quirks.diffusion_gemma_stability_threshold) is not None:
            self._set("stability_threshold", max(0, steps - 1), "diffusion_gemma_stability_threshold")
        elif strategy == "multi_bd" and self._family == "sdar":
            threshold = self._declared["accept_threshold"].parse(self._left.get("accept_threshold", 0.9))
            if threshold != 0.95:
                warn("accept_threshold counts here. The original ran SDAR with 0.95, whatever was set.")

    def _require(self, strategy: str, name: str, supported: Any) -> None:
        if (value := vars(self._quirks)[name]) != supported:
            raise UsageError(
                f"{name} {value} is not supported by the strategy {strategy}, which decodes as its authors do. "
                f"Set it to {str(supported).lower()}.",
                field=name,
            )
        self._used(name)

    def _the_rest(self) -> None:
        if self._quirks.num_pages in (-1, 0):
            self._used("num_pages")
        self._set("max_model_len", names.DEFAULT_MAX_MODEL_LEN, ORIGINAL_DEFAULT)
        for key in [key for key in self._left if key not in ("device_ids", "device_start")]:
            applies = key in self._declared or key in options_of(EngineOptions)
            if not applies and key in names.ALL:
                self._ignore(key)
            else:  # the engine refuses one of ours that doesn't apply
                self._set(key, self._left[key], key)

    def _devices(self) -> None:
        """Place the engine on `device_ids`, and lower the parallel sizes to what this machine can give."""
        listed = _device_ids(self._left["device_ids"]) if "device_ids" in self._left else []
        on_gpus = torch.cuda.is_available() and self.options.get("device") != "cpu"
        if not on_gpus or "device" in self.options:
            self._ignore("device_ids")
            self._ignore("device_start")
        elif listed or self._quirks.device_start:
            if listed != list(range(min(listed, default=0), max(listed, default=-1) + 1)):
                raise UsageError(
                    f"device_ids {listed} must be consecutive. Pick others with CUDA_VISIBLE_DEVICES.",
                    field="device_ids",
                )
            first = listed[0] if listed else self._quirks.device_start
            self._set("device", f"cuda:{first}", "device_ids" if listed else "device_start")

        asked = self._quirks.tensor_parallel_size, self._quirks.data_parallel_size
        if asked == (1, 1) or "ray_address" in self.options:
            return
        sizes = 1, 1
        if on_gpus and torch.cuda.device_count() > 1:
            alone = {key: value for key, value in self.options.items() if not key.endswith("_parallel_size")}
            most = len(listed) or asked[0] * asked[1]
            tensor, data = largest_sizes(resolve_config(self._model, alone), min(asked[0], most), asked[1])
            sizes = tensor, min(data, most // tensor)
        for name, wanted, size in zip(("tensor_parallel_size", "data_parallel_size"), asked, sizes, strict=True):
            if size != wanted:
                warn(f"{name} {wanted} is lowered to {size}, the most that this machine and model allow.")
                self.options[name] = size


def _device_ids(value: Any) -> list[int]:
    words = re.findall(r"[^\s,\[\]()]+", str(value))
    if not all(word.isdecimal() for word in words):
        raise UsageError(f"device_ids must be a list of GPU numbers, not {value!r}.", field="device_ids")
    return [int(word) for word in words]
