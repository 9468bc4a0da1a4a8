"""What a result depends on besides its settings: files, software and hardware."""

import functools
import hashlib
import os
import platform
from collections.abc import Iterable, Mapping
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
from diffulex.plugins.files import own_files

_PACKAGES = ("diffulex", "torch", "triton", "transformers", "tokenizers", "lm_eval", "datasets")
_PROBES, _PROBE_BYTES = 64, 1 << 16
_OF_TOKENIZER = (*TOKENIZER_FILES, "tokenizer.model", "chat_template.json", "additional_chat_templates/*.jinja")
_OF_WEIGHTS = ("*.safetensors", "*.bin", "*.index.json", "*config.json")
_OF_TRAINING = ("optimizer", "scheduler", "training_args")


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
        "weights_hash": _fingerprint(info.location),
        "adapter_hash": adapter and _fingerprint(adapter.location),
        "strategy_hash": _hash_files([Path(file).expanduser()]) if file else None,
        "files": _files(config),
    }


def _files(config: Config) -> dict[str, dict[str, str]]:
    """For each part, the hash of each of its files. The hashes beside it, which older runs have too, see less."""
    info, strategy = config.model, config.decoding_strategy
    holders = {"model": info.location} | ({"adapter": info.adapter.location} if info.adapter else {})
    parts = {part: _files_in(location, (*_OF_WEIGHTS, *_OF_TOKENIZER)) for part, location in holders.items()}
    if all(info.tokenizer_location.folder != location.folder for location in holders.values()):
        parts["tokenizer"] = _files_in(info.tokenizer_location, _OF_TOKENIZER)
    if info.code is not None:
        parts["family"] = _hash_each(own_files(f"{info.code.sources.package}.{info.code.sources.main}"))
    imported = own_files(type(config.strategy()).__module__)
    if isinstance(strategy, str) and ".py:" in strategy:  # its own file has `strategy_hash`
        del imported[Path(strategy.rpartition(":")[0]).expanduser().resolve().name]
    return parts | {"strategy": _hash_each(imported)}


def _files_in(location: Location, patterns: Iterable[str]) -> dict[str, str]:
    if location.revision is not None:
        return {"commit": location.revision}
    paths = sorted({path for pattern in patterns for path in location.folder.glob(pattern) if path.is_file()})
    read = (path for path in paths if not path.name.startswith((".", *_OF_TRAINING)))
    return _hash_each({path.relative_to(location.folder).as_posix(): path for path in read})


def _hash_each(paths: Mapping[str, Path]) -> dict[str, str]:
    def whole(path: Path) -> str:
        stat = path.stat()
        return _hash_whole(path.resolve(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)

    with ThreadPoolExecutor(8) as pool:  # hashing lets go of the GIL, so shards are read side by side
        return dict(zip(paths, pool.map(whole, paths.values()), strict=True))


@functools.cache
def _hash_whole(path: Path, *version: int) -> str:
    """The points of a sweep share their weights, and so one reading of them."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _fingerprint(location: Location) -> str:
    patterns = ("*.safetensors", "*.bin", "*config.json")
    return location.revision or _hash_files(path for pattern in patterns for path in location.folder.glob(pattern))


def _hash_files(paths: Iterable[Path]) -> str:
    """Files of up to 4 MiB are read whole, and larger ones at evenly spaced places."""
    digest = hashlib.sha256()
    for path in sorted(path for path in paths if path.is_file()):
        size = path.stat().st_size
        digest.update(str(size).encode())
        with path.open("rb") as file:
            for start in range(0, size, max(_PROBE_BYTES, size // _PROBES)):
                file.seek(start)
                digest.update(file.read(_PROBE_BYTES))
    return digest.hexdigest()
