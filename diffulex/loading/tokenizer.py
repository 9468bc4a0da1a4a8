"""Tokenizers, as transformers finds and builds them."""

import json
import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from diffulex.contract.errors import UsageError
from diffulex.loading.files import read_config, read_json, read_text
from diffulex.models.inspected import Location, ModelInfo

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_VOCABULARIES = ("tokenizer.*", "vocab.*", "*.model", "tekken.json")
TOKENIZER_FILES = (*_VOCABULARIES, "merges.txt", "tokenizer_config.json", "*_tokens*.json", "chat_template.jinja")
"""Glob patterns that tell whether a folder has a tokenizer. transformers chooses which files to read."""
_GENERIC = "PreTrainedTokenizerFast"


def load_tokenizer(info: ModelInfo) -> "PreTrainedTokenizerFast":
    """The model's tokenizer. It neither truncates nor pads."""
    return read_tokenizer(info.tokenizer_location, info.auto_tokenizer)


def read_tokenizer(location: Location, by_model_type: bool) -> "PreTrainedTokenizerFast":
    """With `by_model_type`, the config.json beside it has a say in its class, as well as its own config."""
    import transformers

    folder, advice = location.folder, "Set tokenizer_path to a Hub id or folder that has it, or save it there again."
    # Without one, transformers makes up a tokenizer that has only special tokens.
    if not location.holds(_VOCABULARIES):
        raise UsageError(f"The tokenizer in {location.name} is missing or incomplete: it has no vocabulary. {advice}")
    own, model = (read_config(folder / name, optional=True) for name in ("tokenizer_config.json", "config.json"))
    model_type = model.text("model_type", "") if by_model_type else ""
    is_stock = bool(model_type) and model_type in transformers.CONFIG_MAPPING
    named = own.text("tokenizer_class", model.text("tokenizer_class", "" if is_stock else _GENERIC))
    # No checkpoint's code is run. Dream's class computes what Qwen2's does.
    named = named.replace("DreamTokenizer", "Qwen2Tokenizer")
    settings = {**own.values, "tokenizer_class": named or None, "auto_map": {}}
    texts = [path for path in folder.glob("*.json") if any(map(path.match, TOKENIZER_FILES))]
    with tempfile.TemporaryDirectory() as scratch:
        # transformers sees the folder with those settings, without the model's config, and with its JSON in UTF-8.
        for path in texts:
            Path(scratch, path.name).write_bytes(read_text(path).encode())
        Path(scratch, "tokenizer_config.json").write_text(json.dumps(settings))
        for name in {*os.listdir(folder)} - {"config.json", *os.listdir(scratch)}:
            Path(scratch, name).symlink_to(folder / name)
        try:
            if named in (_GENERIC, "TokenizersBackend") and not is_stock:  # AutoTokenizer takes seconds to import
                tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(scratch)
            else:
                config = transformers.AutoConfig.for_model(model_type) if is_stock else transformers.PreTrainedConfig()
                config.name_or_path = location.name
                tokenizer = transformers.AutoTokenizer.from_pretrained(scratch, config=config, trust_remote_code=False)
            tokenizer.backend_tokenizer.no_truncation()
            tokenizer.backend_tokenizer.no_padding()
        except Exception as error:  # The tokenizers library raises a bare Exception for a bad file.
            for path in texts:
                read_json(path)
            raise UsageError(f"The tokenizer of {location.name} can't be loaded: {error!r}. {advice}") from error
    tokenizer.name_or_path = location.name
    return tokenizer
