"""The page at /, and the two routes that are private to it."""

import contextlib
import itertools
import json
from collections.abc import AsyncIterator, Iterable
from importlib import resources
from typing import Any

from starlette.responses import HTMLResponse, Response

from diffulex.contract.errors import UsageError
from diffulex.contract.options import Option, options_of
from diffulex.plugins import registry
from diffulex.server.body import Body, sampling_options
from diffulex.server.call import Call, Snapshot
from diffulex.server.responses import Json, event_stream, json_response
from diffulex.server.service import Service
from diffulex.text.stopping import Decode, Detokenizer

_PAGE = resources.files(__package__).joinpath("playground.html").read_text(encoding="utf-8")
_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'"
)
_SAMPLING = {"max_tokens": 128, "temperature": 0.0, "seed": None, "speculative_steps": None}
_CHAT = Option("chat", bool, False, False, ())


async def page() -> Response:
    return HTMLResponse(_PAGE, headers={"Content-Security-Policy": _POLICY})


def options(service: Service) -> Response:
    """The controls: the server's own strategy first, then each other one that can run this model."""
    service.require_ready()
    config = service.encoder.config
    own = config.strategy()
    names = registry.strategy_names()
    label = next((name for name in names if name == config.decoding_strategy), type(own).__name__)
    strategies = [{"name": None, "label": label, "trained": True, **_describe(own)}]
    for name in (name for name in names if name != label):
        try:
            described = _describe(config.strategy(name))
        except UsageError:
            continue
        trained = name in config.model.trained_for or not registry.is_built_in(name)
        strategies.append({"name": name, "label": name, "trained": trained, **described})
    declared, defaults = sampling_options(service), service.defaults.sampling
    return json_response(
        {
            "model": service.model_name,
            "is_demo": config.model.name == "demo",
            "chat": bool(service.encoder.tokenizer.chat_template),
            "sampling": [_control(declared[name], defaults.get(name, usual)) for name, usual in _SAMPLING.items()],
            "strategies": strategies,
        }
    )


async def run(body: Body, service: Service) -> Response:
    prompt, delivery = body.take_bulk("prompt"), body.delivery()
    if body.take_option(_CHAT):
        order = body.chat_order([{"role": "user", "content": prompt}], body.chat_options(), delivery)
    else:
        order = body.prompt_order([prompt], delivery)
    body.refuse_rest({})
    return event_stream(_frames(await service.start(order, "steps"), service.encoder.decode))


def _describe(strategy: Any) -> Json:
    controls = []
    for option in (each for each in options_of(type(strategy)).values() if each.from_clients):
        value = vars(strategy)[option.name]
        if option.kind is not None:
            controls.append(_control(option, value))
        elif option.members and str not in option.members:
            with contextlib.suppress(TypeError):  # a value that JSON can't hold has no control, and stays as it is
                controls.append(_control(option, value if isinstance(value, str | None) else json.dumps(value)))
    return {"options": controls, "fills_holes": strategy.fills_holes}


def _control(option: Option, value: Any) -> Json:
    """A list or a mapping is edited as text."""
    fields = {name: each for name, each in vars(option).items() if name != "members"}
    return fields | {"default": value, "kind": (option.kind or str).__name__}


async def _frames(call: Call, decode: Decode) -> AsyncIterator[Json]:
    """For each forward, the text of each newly settled token, and of each draft token, with None for a mask."""
    settled, before = Detokenizer(decode), Snapshot()
    async for _, snapshot in call.updates():
        pieces = [settled.push([token]) for token in snapshot.token_ids[len(before.token_ids) :]]
        yield {
            "settled": pieces,
            "draft": [] if snapshot.finish_reason else _draft_pieces(snapshot.draft_ids, decode),
            "rest": settled.flush() if snapshot.finish_reason else "",
            "erased": snapshot.erased_since(before),
            "nfe": snapshot.nfe,
            "steps": snapshot.steps,
            "seconds": snapshot.seconds,
            "finish_reason": snapshot.finish_reason,
        }
        before = snapshot


def _draft_pieces(draft: Iterable[int | None], decode: Decode) -> list[str | None]:
    pieces: list[str | None] = []
    for masked, run in itertools.groupby(draft, key=lambda token: token is None):
        detokenizer = Detokenizer(decode)
        pieces += [None if token is None else detokenizer.push([token]) for token in run]
        if not masked:
            pieces[-1] = f"{pieces[-1]}{detokenizer.flush()}"
    return pieces
