"""The server's own options."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from diffulex.contract.errors import UsageError
from diffulex.contract.options import option
from diffulex.text.reply_formats import Parsers

_SHORTEST_WAIT = 0.001


@dataclass(frozen=True, kw_only=True)
class ServerOptions(Parsers):
    host: str = option("127.0.0.1", "Address to listen on.")
    port: int = option(8000, "Port to listen on. 0 takes a free one.", low=0, high=65535)
    api_key: str | None = option(None, "Bearer token for all but /health and the page. Or set DIFFULEX_API_KEY.")
    allowed_hosts: Sequence[str] = option((), "Without a key, further host names that reach a loopback port, or *.")
    allowed_origins: Sequence[str] = option((), "Origins, such as http://localhost:3000, whose pages may call, or *.")
    generation_config: Literal["auto", "none", "vllm"] = option(
        "auto", "With auto, the checkpoint's sampling settings apply where a request is silent. vllm means none."
    )
    served_model_name: str | None = option(None, "The model's name in answers. By default the one it was loaded by.")
    log_level: Literal["critical", "error", "warning", "info", "debug", "trace"] = option("info", "What to log.")
    trust_request_chat_template: bool = option(False, "Run templates that clients send. One can tie the server up.")
    allow_dropped_parts: bool = option(False, "Log, and do not refuse, what the chat template leaves out of a prompt.")
    max_queue: int = option(256, "Places for unread answers, beyond those that can run at once.", low=1)
    max_body_bytes: int = option(4 << 20, "Largest request body.", low=1)
    max_prompts: int = option(64, "Most answers that one request asks for: its prompts times n.", low=1)
    max_logprob_entries: int = option(1 << 20, "Most log-probabilities that one request's answers may list.", low=1)
    max_speculative_steps: int = option(8, "Most speculative_steps that a request may ask for.", low=0, high=64)
    max_branch_rows: int | None = option(
        None,
        "Most rows of a request's branches. By default max_model_len or max_num_batched_tokens, the larger.",
        low=0,
    )
    max_stop_strings: int = option(16, "Most stop strings in a request.", low=1)
    max_stop_length: int = option(256, "Most characters in a stop string.", low=1)
    max_chat_values: int = option(16384, "Most JSON values in a chat's messages, tools and other inputs.", low=1)
    max_option_bytes: int = option(4096, "Largest JSON of any other field, such as decoding_options.", low=1)
    request_timeout: float = option(3600.0, "Seconds from admission to a request's end.", low=_SHORTEST_WAIT)
    client_timeout: float = option(60.0, "Seconds to wait for a body, or for a client to read.", low=_SHORTEST_WAIT)
    drain_timeout: float = option(10.0, "Seconds from SIGTERM until open requests are ended.", low=_SHORTEST_WAIT)

    def __post_init__(self) -> None:
        super().__post_init__()
        # Both are what an unset shell variable gives, and would open the server to everyone.
        if not self.host.strip():
            raise UsageError("host is empty.")
        if self.api_key is not None and not self.api_key.strip():
            raise UsageError("api_key is empty.")
        object.__setattr__(self, "allowed_origins", [each.lower().rstrip("/") for each in self.allowed_origins])
