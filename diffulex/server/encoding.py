"""From a request's prompts and messages to token ids. This runs on neither the event loop nor the engine's thread."""

import functools
import itertools
import logging
import re
from collections.abc import Mapping
from typing import Any

from diffulex.config import Config
from diffulex.contract.errors import UsageError
from diffulex.server.errors import invalid
from diffulex.text.chat import ChatOptions, ChatTemplate
from diffulex.text.prompts import encode_text, with_suffix
from diffulex.text.spelling import bytes_of

logger = logging.getLogger("diffulex")

DEEPEST = 32


def is_within(root: Any, most: int) -> bool:
    """Whether some JSON has at most this many values, on at most DEEPEST levels. It looks at no more than that."""
    level, count = [root], 1
    for _ in range(DEEPEST):
        parents = [each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)]
        count += sum(map(len, parents))
        if not parents or count > most:
            return count <= most
        level = [child for parent in parents for child in parent]
    return False


class Encoder:
    """`variables` are the server's defaults for the chat template."""

    def __init__(self, tokenizer: Any, config: Config, max_chat_values: int, variables: Mapping[str, Any]) -> None:
        self.tokenizer, self.config, self._max_chat_values = tokenizer, config, max_chat_values
        self._variables = variables
        self._template = ChatTemplate(tokenizer, defaults=variables)
        if variables and tokenizer.chat_template:  # so that a fault in them shows now, and is blamed on no client
            ChatTemplate(tokenizer).render([{"role": "user", "content": "Hello."}], variables=variables)
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, sorted(special, key=len, reverse=True))))
        self._special_starts = {token[:end] for token in special for end in range(1, len(token))}
        self._longest_special = max(map(len, special), default=0)
        self.bytes_of = functools.cache(lambda token: bytes_of(tokenizer, [token])[0])

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)

    def without_special_tokens(self, text: str, ended: bool) -> str:
        """Settled text can end inside a token, so what may be the start of a special one waits for the rest."""
        *before, last = self._special.split(text)
        starts = range(0 if ended else min(len(last), self._longest_special), 0, -1)
        held = next((length for length in starts if last[-length:] in self._special_starts), 0)
        return "".join(before) + last[: len(last) - held]

    def prompts(self, prompts: list[Any], add_special_tokens: bool, suffix: str = "", gap: int = 0) -> list[list[Any]]:
        """The engine checks the ids. A suffix becomes ids here, after its gap, to spare the engine's thread."""
        if suffix:
            self._encode(suffix, False, "suffix")
        encoded = []
        for index, prompt in enumerate(prompts):
            try:
                if isinstance(prompt, str):  # an empty one stays empty: it would pass as a lone BOS
                    prompt = self._encode(prompt, add_special_tokens) if prompt or suffix else []
                elif None in prompt and any(isinstance(part, str) for part in prompt):
                    raise UsageError("A prompt with holes holds token ids and nulls, and no text. /tokenize gives ids.")
                if suffix:
                    prompt = with_suffix(self.tokenizer, prompt, min(gap, self.config.max_model_len), suffix)
            except UsageError as error:
                raise invalid("prompt", f"Prompt {index}: " * (len(prompts) > 1) + str(error)) from None
            encoded.append(prompt)
        return encoded

    def chat(self, messages: Any, options: ChatOptions) -> list[int]:
        source = options.chat_template
        template = self._template if source is None else ChatTemplate(self.tokenizer, source, self._variables)
        # A template runs as Python, and so takes turns with the engine's thread for as long as it renders.
        most, others = self._max_chat_values, [options.tools, options.chat_template_kwargs, options.documents]
        # Reading parses the tool calls' arguments, so there may be more values after it.
        if not is_within(messages, most) or not is_within([messages := template.read(messages), *others], most):
            limit = f"the limit of {most} values or {DEEPEST} levels of JSON"
            raise invalid("messages", f"messages, tools, documents and chat_template_kwargs are over {limit}.")
        text = template.prompt(messages, options, lambda loss: logger.warning("%.300a", loss))
        return self._encode(text, options.add_special_tokens)

    def offsets(self, text: str, add_special_tokens: bool) -> list[int]:
        """Where each of a text's tokens starts, with the space that some tokenizers leave out of its span."""
        spans = self.tokenizer.backend_tokenizer.encode(text, add_special_tokens=add_special_tokens).offsets
        return [min(start, end) for (_, end), (start, _) in itertools.pairwise([(0, 0), *spans])]

    def _encode(self, text: str, add_special_tokens: bool, field: str = "prompt") -> list[int]:
        """Megabytes take seconds and hundreds of MiB to tokenise, so a long text is tried from its start."""
        limit = self.config.max_model_len
        cut = 8 * limit
        while cut < len(text):
            # Twice the limit, since a cut can split the last word into more tokens than the whole text has for it.
            if len(encode_text(self.tokenizer, text[:cut], add_special_tokens)) > 2 * limit:
                message = f"The {field} is too long: its first {cut} characters pass max_model_len {limit}."
                raise UsageError(message, field=field)
            cut *= 2
        return encode_text(self.tokenizer, text, add_special_tokens)
