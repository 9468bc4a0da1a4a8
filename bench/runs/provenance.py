"""What a result depends on besides its settings: files, software and hardware."""

import functools
import hashlib
import os
import platform
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch

from diffulex.config import Config
from diffulex.devices import cpu_name
from diffulex.engine.run.runner import DTYPES
from diffulex.kernels import select_ops
from diffulex.loading.tokenizer import TOKENIZER_FILES
from diffulex.models.inspected import Location
from diffulex.plugins import imports, registry
from diffulex.plugins.files import own_files

from ..tasks import digest

_PACKAGES = ("diffulex", "torch", "triton", "transformers", "tokenizers", "lm_eval", "datasets")
_PROBES, _PROBE_BYTES = 64, 1 << 16
# A stored run is compared with what these patterns find, so further files have a part of their own.
_OF_TOKENIZER = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tokenizer.model"),
    *("vocab.json", "merges.txt", "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
_OF_WEIGHTS = ("*.safetensors", "*.bin", "*.index.json", "*config.json")
_OF_TRAINING = ("optimizer", "scheduler", "training_args")
_BUILT_IN = ("diffulex.strategies", "diffulex.samplers")


def versions() -> dict[str, str | None]:
    found: dict[str, str | None] = {"python": platform.python_version(), "cuda": torch.version.cuda}
    for name in _PACKAGES:
        found[name] = next((package.version for package in metadata.distributions(name=name)), None)
    return found


def hardware(config: Config) -> dict[str, Any]:
    gpus = range(torch.cuda.device_count() if str(config.options.device).startswith("cuda") else 0)
    options, kernels = config.options, config.options.kernels
    here = options.ray_address is None  # a cluster's nodes choose for themselves
    return {
        "platform": platform.platform(),
        "cpu": cpu_name(),
        "cores": os.cpu_count(),
        "kernels": select_ops(str(options.device), kernels, DTYPES[str(options.dtype)]).name if here else kernels,
        "threads": torch.get_num_threads(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "gpus": [torch.cuda.get_device_name(index) for index in gpus],
    }


def model(config: Config) -> dict[str, Any]:
    info, adapter, strategy = config.model, config.model.adapter, config.decoding_strategy
    file = strategy.rpartition(":")[0] if isinstance(strategy, str) else ""
    return {
        "name": info.name,
        "family": info.family,
        "adapter": adapter and adapter.location.name,
        "adapter_base": adapter and adapter.base_name,
        "weights_hash": _sampled(info.location),
        "adapter_hash": adapter and _sampled(adapter.location),
        "strategy_hash": _probed([Path(file).expanduser()]) if file else None,
        "files": _files(config),
    }


def _files(config: Config) -> dict[str, dict[str, str]]:
    """For each part, the hash of each of its files. The hashes beside it, which older runs have too, see less."""
    info, strategy = config.model, config.decoding_strategy
    holders = {"model": info.location} | ({"adapter": info.adapter.location} if info.adapter else {})
    parts = {part: _files_in(location, (*_OF_WEIGHTS, *_OF_TOKENIZER)) for part, location in holders.items()}
    if all(info.tokenizer_location.folder != location.folder for location in holders.values()):
        parts["tokenizer"] = _files_in(info.tokenizer_location, _OF_TOKENIZER)
    further = _files_in(info.tokenizer_location, TOKENIZER_FILES)
    parts["vocabulary"] = {name: further[name] for name in further if not any(name in own for own in parts.values())}
    if (module := getattr(info.architecture, "module", None)) is not None:
        parts["module"] = _of_module(module)
    cls = type(config.strategy())
    code = {"strategy": own_files(cls.__module__)}
    if isinstance(strategy, str) and ".py:" in strategy:  # its own file has `strategy_hash`
        del code["strategy"][Path(strategy.rpartition(":")[0]).expanduser().resolve().name]
    if info.code is not None:
        code["family"] = own_files(info.code.sources.package)
    code["built_in"], code["package"] = {}, {}
    for name in (each.__module__ for each in cls.__mro__):
        if name.startswith(_BUILT_IN):
            code["built_in"] |= _within(_BUILT_IN, name)
        elif (top := name.partition(".")[0]) not in (*sys.stdlib_module_names, "diffulex") and not own_files(name):
            code["package"] |= _within((top,), name)
    if entry := registry.family_entry_points().get(info.family):
        code["package"] |= own_files(entry.module) or _within((entry.module.partition(".")[0],), entry.module)
    hashed = {part: {name: hashlib.sha256(own[name]).hexdigest() for name in sorted(own)} for part, own in code.items()}
    return parts | hashed


def _within(packages: tuple[str, ...], module: str) -> dict[str, bytes]:
    """An installed module, with what it imports from these packages."""
    found = imports.reached(imports.loaded(module), lambda name, _: name if name.startswith(packages) else None)
    return {name: each.source for name, each in found.items() if name.startswith(packages)}


def _of_module(module: torch.nn.Module) -> dict[str, str]:
    """A user's function may take its weights from anywhere, so this goes by what it returned."""
    weights = hashlib.sha256()
    for name, tensor in module.state_dict().items():
        if isinstance(tensor, torch.Tensor):
            weights.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
            weights.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    config: dict[str, Any] = getattr(getattr(module, "config", None), "to_dict", dict)()
    config = {key: value for key, value in config.items() if key not in ("_name_or_path", "transformers_version")}
    return {"weights": weights.hexdigest(), "config": digest(config)}


def _files_in(location: Location, patterns: Iterable[str]) -> dict[str, str]:
    if location.revision is not None:
        return {"commit": location.revision}
    paths = sorted({path for pattern in patterns for path in location.folder.glob(pattern) if path.is_file()})
    read = [path for path in paths if not path.name.startswith((".", *_OF_TRAINING))]
    names = [path.relative_to(location.folder).as_posix() for path in read]

    def whole(path: Path) -> str:
        stat = path.stat()
        return _hash_whole(path.resolve(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)

    with ThreadPoolExecutor(8) as pool:  # hashing lets go of the GIL, so shards are read side by side
        return dict(zip(names, pool.map(whole, read), strict=True))


@functools.cache
def _hash_whole(path: Path, *version: int) -> str:
    """The points of a sweep share their weights, and so one reading of them."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _sampled(location: Location) -> str:
    patterns = ("*.safetensors", "*.bin", "*config.json")
    return location.revision or _probed(path for pattern in patterns for path in location.folder.glob(pattern))


def _probed(paths: Iterable[Path]) -> str:
    """Files of up to 4 MiB are read whole, and larger ones at evenly spaced places."""
    found = hashlib.sha256()
    for path in sorted(path for path in paths if path.is_file()):
        size = path.stat().st_size
        found.update(str(size).encode())
        with path.open("rb") as file:
            for start in range(0, size, max(_PROBE_BYTES, size // _PROBES)):
                file.seek(start)
                found.update(file.read(_PROBE_BYTES))
    return found.hexdigest()
