"""The server's own options."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from diffulex.contract.errors import UsageError
from diffulex.contract.options import Checked, option

_SHORTEST_WAIT = 0.001


@dataclass(frozen=True, kw_only=True)
class ServerOptions(Checked):
    host: str = option("127.0.0.1", "Address to listen on.")
    port: int = option(8000, "Port to listen on. 0 takes a free one.", low=0, high=65535)
    api_key: str | None = option(None, "Bearer token for all but /health and the page. Or set DIFFULEX_API_KEY.")
    served_model_name: str | None = option(None, "The model's name in answers. By default the one it was loaded by.")
    log_level: Literal["critical", "error", "warning", "info", "debug", "trace"] = option("info", "What to log.")
    trust_request_chat_template: bool = option(False, "Run templates that clients send. One can tie the server up.")
    allow_dropped_parts: bool = option(False, "Log, and do not refuse, what the chat template leaves out of a prompt.")
    max_queue: int = option(256, "Most prompts that are open beyond those that can run at once.", low=1)
    max_body_bytes: int = option(4 << 20, "Largest request body.", low=1)
    max_prompts: int = option(64, "Most answers that one request asks for: its prompts times n.", low=1)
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


@dataclass(frozen=True)
class RequestDefaults:
    """What applies where a request is silent, in place of the declared defaults."""

    sampling: Mapping[str, Any] = field(default_factory=dict)
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
