"""Keeps text apart from OmegaConf's syntax, in which `${...}` is a reference and `???` a missing value."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import yaml
from omegaconf import OmegaConf

_OPENING = re.compile(r"(\\*)\$\{(?=\s*(?:([\w.-]+)\s*([:\[}]))?)")
_MISSING = re.compile(r"\\*\?\?\?")
_TEXT = "\0?"  # Hydra 1.3's OmegaConf has no escape for "???", so it holds that text behind this mark


def escaped(value: Any, names: Collection[str] | None = None) -> Any:
    """As a file must spell it. With `names`, escapes and references to those keys or to resolvers stay."""

    def opening(found: re.Match[str]) -> str:
        slashes, name, end = found.groups("")
        is_setting = name.partition(".")[0] in (names or ()) or re.match(r"\.+\w", name)
        refers = OmegaConf.has_resolver(name) if end == ":" else is_setting
        return found[0] if names is not None and (refers or len(slashes) % 2) else f"{slashes}\\{found[0]}"

    return each_string(value, lambda text: "\\" * bool(_MISSING.fullmatch(text)) + _OPENING.sub(opening, text))


def marked(value: Any) -> Any:
    """A file's value, for OmegaConf."""
    return each_string(value, lambda text: _TEXT + text[1:] if text != "???" and _MISSING.fullmatch(text) else text)


def resolved(node: Any) -> Any:
    """What OmegaConf holds, as plain data."""
    data = OmegaConf.to_container(node, resolve=True, throw_on_missing=True) if OmegaConf.is_config(node) else node
    return each_string(data, lambda text: text.replace(_TEXT, ""))


def refers_to(value: Any, key: str) -> bool:
    return re.search(rf"\$\{{(?:[\w.]+:)?[\s.]*{re.escape(key)}\b", repr(value)) is not None


def to_yaml(document: Any, *, escape: bool = True) -> str:
    """A config file whose strings all read back as the text that they are, or without `escape` as references."""
    plain = escaped(document) if escape else each_string(document, str)
    return yaml.dump(plain, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def each_string(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {key: each_string(inner, change) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [each_string(inner, change) for inner in value]
    return change(str(value)) if isinstance(value, str) else value


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Outside double quotes, YAML reads Unicode's other line ends as a space.
        return self.represent_scalar("tag:yaml.org,2002:str", data, None if data.isprintable() else '"')


_Dumper.add_representer(str, _Dumper.represent_str)
