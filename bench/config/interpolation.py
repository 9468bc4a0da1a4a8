"""Keeps text apart from OmegaConf's syntax, in which `${...}` is a reference and `???` a missing value."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import yaml
from omegaconf import OmegaConf

# While OmegaConf holds text, these stand in for its syntax. Its own escapes differ from version to version.
_DOLLAR, _TEXT = "\0$\0", "\0?"
_OPENING = re.compile(r"(\\*)\$\{")
_MISSING = re.compile(r"\\*\?\?\?")
_REFERENCE = re.compile(r"\s*(?:(?:engine|eval)[.\[}]|\.+\w|(?P<resolver>[\w.-]+)\s*:)")


class Template(str):
    """The value of a `key=value` override, which may refer to another setting. A flag's value is a plain string."""


def as_templates(value: Any) -> Any:
    return each_string(value, lambda text: Template(text) if "${" in text else text)


def hidden(value: Any, variables: Collection[str] = ()) -> Any:
    """A value from the command line, for OmegaConf. Only a template's references and escapes are left for it to see.

    `variables` are the config's keys beside its sections.
    """

    def opening(found: re.Match[str]) -> str:
        rest = found.string[found.end() :]
        if isinstance(found.string, Template) and (len(found[1]) % 2 or _refers(rest, variables)):
            return found[0]
        return f"{found[1]}{_DOLLAR}{{"

    return each_string(value, lambda text: _TEXT * bool(_MISSING.fullmatch(text)) + str(_OPENING.sub(opening, text)))


def from_file(value: Any) -> Any:
    """A file's value, for OmegaConf. In a file, a backslash before `???` makes it text."""
    return each_string(value, lambda text: _TEXT + text[1:] if text != "???" and _MISSING.fullmatch(text) else text)


def revealed(value: Any) -> Any:
    """Undoes `hidden` and `from_file`, once OmegaConf has resolved the references."""
    return each_string(value, lambda text: text.replace(_DOLLAR, "$").replace(_TEXT, ""))


def escaped(text: str) -> str:
    """As a config file must spell it."""
    return "\\" * bool(_MISSING.fullmatch(text)) + _OPENING.sub(r"\1\1\\${", text)


def to_yaml(document: Any, *, escape: bool = True) -> str:
    """A config file whose strings all read back as the text that they are, or without `escape` as references."""
    return yaml.dump(
        each_string(document, escaped if escape else str), Dumper=_Dumper, sort_keys=False, allow_unicode=True
    )


def refers_to(value: Any, key: str) -> bool:
    return re.search(rf"\$\{{(?:[\w.]+:)?[\s.]*{re.escape(key)}\b", repr(value)) is not None


def _refers(rest: str, variables: Collection[str]) -> bool:
    if re.split(r"[.\[}]", rest)[0].strip() in variables:
        return True
    found = _REFERENCE.match(rest)
    return found is not None and (found["resolver"] is None or OmegaConf.has_resolver(found["resolver"]))


def each_string(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {key: each_string(inner, change) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [each_string(inner, change) for inner in value]
    return change(value) if isinstance(value, str) else value


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Outside double quotes, YAML reads Unicode's other line ends as a space.
        return self.represent_scalar("tag:yaml.org,2002:str", data, None if data.isprintable() else '"')


_Dumper.add_representer(str, _Dumper.represent_str)
