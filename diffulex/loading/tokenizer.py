"""Tokenizers, through transformers' stock classes."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from diffulex.contract.errors import UsageError
from diffulex.loading.files import read_config, read_json, read_text
from diffulex.models.config_file import ConfigFile
from diffulex.models.families.masked_lm import is_masked_lm
from diffulex.models.inspected import Location, ModelInfo

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
)
_GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
# Dream's own class, which is remote code, computes what Qwen2's does.
_QWEN_CLASSES = ("Qwen2Tokenizer", "Qwen2TokenizerFast", "DreamTokenizer")


def load_tokenizer(info: ModelInfo) -> "PreTrainedTokenizerFast":
    """The model's tokenizer. It neither truncates nor pads."""
    return read_tokenizer(info.tokenizer_location, info.stock_tokenizer)


def read_tokenizer(location: Location, stock: str | None) -> "PreTrainedTokenizerFast":
    load = _loader(location, stock)
    files = [path for name in TOKENIZER_FILES if (path := location.folder / name).exists()]
    # transformers sees only clean copies: no byte order mark or CRLF, and no config.json or code to look into.
    with tempfile.TemporaryDirectory() as scratch:
        for path in files:
            Path(scratch, path.name).write_bytes(read_text(path).replace("\r\n", "\n").encode())
        try:
            tokenizer = load(scratch, trust_remote_code=False)
        except Exception as error:  # The tokenizers library raises a bare Exception for a bad file.
            for path in files:
                if path.suffix == ".json":
                    read_json(path)
            raise UsageError(f"The tokenizer of {location.name} can't be loaded: {error!r}.") from error
    tokenizer.name_or_path = location.name
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer


def _loader(location: Location, stock: str | None) -> Callable[..., Any]:
    import transformers

    folder = location.folder
    config = read_config(folder / "tokenizer_config.json", optional=True)
    if (folder / "tokenizer.json").exists():
        # A masked language model's files often name no class, and leave the special tokens to it.
        unnamed = "" if stock and is_masked_lm(ConfigFile({"model_type": stock})) else _GENERIC_CLASSES[0]
        if stock and config.text("tokenizer_class", unnamed) not in _GENERIC_CLASSES and "auto_map" not in config:
            # It may rebuild the tokenizer from its class, and split text otherwise than tokenizer.json says.
            its_config = transformers.AutoConfig.for_model(stock)
            return functools.partial(transformers.AutoTokenizer.from_pretrained, config=its_config)
        return transformers.PreTrainedTokenizerFast.from_pretrained
    if not ((folder / "vocab.json").exists() and (folder / "merges.txt").exists()):
        raise UsageError(
            f"The tokenizer in {location.name} is missing or incomplete: it has neither tokenizer.json nor vocab.json "
            "with merges.txt. Set tokenizer_path to a Hub id or folder that has them, or save it there again."
        )
    if (name := config.text("tokenizer_class")) not in _QWEN_CLASSES:
        raise config.error(f"the class {name} needs a tokenizer.json, since vocab.json doesn't say how to split text")
    return transformers.Qwen2Tokenizer.from_pretrained
