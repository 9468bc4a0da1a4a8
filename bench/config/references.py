"""Resolves `${...}`, also where it names a setting that nobody wrote down."""

import contextlib
from collections.abc import Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationKeyError, OmegaConfBaseException

from diffulex.contract.options import options_of

from .baselines import own_options
from .interpolation import hidden, revealed
from .settings import EvalOptions, effective_engine, fault


class References:
    def __init__(self, composed: DictConfig, origins: Mapping[str, str]) -> None:
        self._composed, self._origins = composed, origins
        self._written = {section: list(composed[section]) for section in ("engine", "eval")}
        # Only as they are needed: the engine's take a look at the checkpoint, and `oc.select` asks what is unset.
        self._fillers = [self._fill_eval, self._fill_engine]

    def value(self, key: str) -> Any:
        """As plain data. A section holds only the keys that were written."""
        while True:
            try:
                found = OmegaConf.select(self._composed, key, throw_on_missing=True)
                if OmegaConf.is_config(found):
                    found = OmegaConf.to_container(found, resolve=True, throw_on_missing=True)
                return revealed({name: found[name] for name in self._written[key]} if key in self._written else found)
            except OmegaConfBaseException as error:
                if not (isinstance(error, InterpolationKeyError) and self._fillers):
                    raise fault(error, self._origins) from None
            self._fillers.pop(0)()

    def _fill_eval(self) -> None:
        self._fill("eval", {name: declared.default for name, declared in options_of(EvalOptions).items()})

    def _fill_engine(self) -> None:
        known: dict[str, Any] = {}
        for name in self._written["engine"]:
            with contextlib.suppress(OmegaConfBaseException):  # it waits for a default, or is reported later
                found = self._composed.engine[name]
                known[name] = revealed(OmegaConf.to_object(found) if OmegaConf.is_config(found) else found)
        if not isinstance(model := known.pop("model_path", None), str):
            return
        settings = effective_engine(model, own_options(model, known, self._origins), self._origins).settings()
        self._fill(
            "engine", {k: value for k, (value, _) in settings.items() if isinstance(value, str | int | float | None)}
        )

    def _fill(self, section: str, defaults: Mapping[str, Any]) -> None:
        for name in defaults.keys() - self._written[section]:
            self._composed[section][name] = hidden(defaults[name])
