"""The OpenAPI document. Its request fields come from the declarations that the routes parse with."""

from collections.abc import Iterable
from importlib import metadata

from diffulex.contract.options import Option, options_of
from diffulex.plugins import registry
from diffulex.server import echo, logprobs, openai
from diffulex.server.body import ADD_SPECIAL_TOKENS, MODEL, SUFFIX, Delivery, chat_options, sampling_options
from diffulex.server.denoising import STREAM_MODE
from diffulex.server.responses import Json
from diffulex.server.service import Service

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}
_TEXT, _COUNT, _FLAG, _OBJECT = ({"type": name} for name in ("string", "integer", "boolean", "object"))
_NULL = {"type": "null"}


def _list(items: Json) -> Json:
    return {"type": "array", "items": items}


def _any(*schemas: Json) -> Json:
    return {"anyOf": list(schemas)}


def _object(required: Json, optional: Json | None = None) -> Json:
    return {"type": "object", "properties": required | (optional or {}), "required": list(required)}


def _ref(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}


_IDS = _list(_COUNT | {"minimum": 0})
_GAPPED = _list(_any(_COUNT | {"minimum": 0}, _NULL)) | {"description": "Token ids. A null is a hole to fill."}
_MESSAGES = _list(_ref("Message")) | {"minItems": 1}
_SHAPES = {
    "stop": _any(_TEXT, _list(_TEXT)),
    "decoding_options": _OBJECT,
    "stop_token_ids": _IDS,
    "allowed_token_ids": _IDS,
    "logit_bias": _OBJECT | {"additionalProperties": {"type": "number"}},
    "structured_outputs": _object({}, {"regex": _TEXT, "json": _any(_OBJECT, _TEXT), "choice": _list(_TEXT)}),
    "tools": _list(_OBJECT),
    "tool_choice": _any({"enum": ["auto", "none", "required"]}, _object({"function": _object({"name": _TEXT})})),
    "documents": _list(_OBJECT),
    "chat_template_kwargs": _OBJECT,
}
"""Of the options that are not a plain number, string or flag."""


def document(service: Service) -> Json:
    """With this server's own defaults and strategies."""
    status = _object({"status": _TEXT})
    health = _operation("health", "The server's state.", _ref("Health"))
    health["responses"]["503"] = _response("Loading, draining or failed.", _ref("Health"))
    metrics = _operation("metrics", "Counters in Prometheus' format.", _TEXT)
    metrics["responses"]["200"]["content"] = {"text/plain": {"schema": _TEXT}}
    profile = _operation("start_profile", "Start a torch profiler trace.", status, "ProfileRequest")
    profile["requestBody"]["required"] = False
    posts = {
        "/v1/chat/completions": _streaming("chat", "Answer a conversation.", "ChatCompletion"),
        "/v1/completions": _streaming("complete", "Continue one prompt or several.", "Completion"),
        "/generate": _streaming("generate", "Continue one prompt, with token ids and denoising steps.", "Generation"),
        "/tokenize": _operation("tokenize", "The ids of a prompt or a chat.", _ref("Tokens"), "TokenizeRequest"),
        "/detokenize": _operation("detokenize", "The text of ids.", _object({"prompt": _TEXT}), "DetokenizeRequest"),
        "/start_profile": profile,
        "/stop_profile": _operation("stop_profile", "End the trace and write it.", status),
    }
    gets = {
        "/v1/models": _operation("models", "The model and its adapters.", _object({"data": _list(_ref("Model"))})),
        "/v1/models/{model}": _operation("model", "One of them.", _ref("Model"))
        | {"parameters": [{"name": "model", "in": "path", "required": True, "schema": _TEXT}]},
        "/health": health | {"security": []},
        "/metrics": metrics,
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Diffulex", "version": metadata.version("diffulex")},
        "paths": {path: {"post": each} for path, each in posts.items()}
        | {path: {"get": each} for path, each in gets.items()},
        "components": {
            "schemas": _requests(service) | _answers(),
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
        "security": [] if service.options.api_key is None else [{"key": []}],
    }


def _requests(service: Service) -> Json:
    common = _fields([*sampling_options(service).values(), *options_of(Delivery).values()])
    chat = _fields([*chat_options(service).values(), openai.REASONING_EFFORT])
    special, model = _fields([ADD_SPECIAL_TOKENS]), _fields([MODEL])
    raw = special | _fields([SUFFIX])
    if service.state == "ready":  # the default depends on the model
        common["decoding_options"]["description"] += f" Its branches may take {service.max_branch_rows} rows a step."
    v1 = common | model | _fields([openai.N, openai.MAX_COMPLETION_TOKENS, logprobs.SKIP_SPECIAL_TOKENS])
    v1["stream_options"] = _any(_object({}, dict.fromkeys(logprobs.STREAM_OPTIONS, _any(_FLAG, _NULL))), _NULL)
    kinds = {"type": {"enum": ["text", "json_object", "json_schema"]}}
    v1["response_format"] = _any(_object(kinds, {"json_schema": _object({"schema": _OBJECT})}), _NULL)
    v1 |= {name: {"description": "Not used."} for name in openai.LABELS}
    v1 |= {
        name: {"enum": [*values, None], "description": "Only these values are supported."}
        for name, values in openai.NEUTRAL.items()
    }
    v1 |= _fields([logprobs.RETURN_IDS, logprobs.TOKENS_AS_IDS])
    for_chat, for_text = (
        _fields([logprobs.CHAT_LOGPROBS, logprobs.TOP_LOGPROBS]),
        _fields([logprobs.LOGPROBS, echo.ECHO]),
    )
    for_chat["suffix"] = {"enum": ["", None], "description": "A chat takes none."}
    for_text["logprobs"]["anyOf"].append({"const": False})
    for_text["max_tokens"] = common["max_tokens"] | _any(_COUNT | {"minimum": 0}, _NULL)  # 0 is for echo
    part = _object({"type": {"const": "text"}, "text": _TEXT})
    message = {"content": _any(_TEXT, _list(part), _NULL), "tool_calls": _any(_list(_OBJECT), _NULL)}
    message |= dict.fromkeys(("name", "tool_call_id", "reasoning_content"), _any(_TEXT, _NULL))
    return {
        "Message": _object({"role": _TEXT}, message) | {"description": "A text that the template ignores is refused."},
        "ChatCompletionRequest": _object({"messages": _MESSAGES}, v1 | chat | for_chat),
        "CompletionRequest": _object(
            {"prompt": _any(_TEXT, _GAPPED, _list(_any(_TEXT, _GAPPED)))}, v1 | raw | for_text
        ),
        "GenerationRequest": _object({"prompt": _any(_TEXT, _GAPPED)}, common | raw | _fields([STREAM_MODE])),
        "TokenizeRequest": _any(
            _object({"prompt": _TEXT}, model | special), _object({"messages": _MESSAGES}, model | chat)
        ),
        "DetokenizeRequest": _object({"tokens": _IDS}, model),
        "ProfileRequest": _object({}, {"profile_prefix": _any(_TEXT, _NULL)}),
    }


def _answers() -> Json:
    def completion(content: Json, scores: Json, in_choice: Json, in_answer: Json) -> Json:
        more = {"stop_reason": _TEXT, "logprobs": _any(_object(scores), _NULL), "step_map": _IDS, "token_ids": _IDS}
        choice = _object({"index": _COUNT, **content, "finish_reason": _TEXT}, more | in_choice)
        head = {"id": _TEXT, "object": _TEXT, "created": _COUNT, "model": _TEXT}
        return _object(head | {"choices": _list(choice), "usage": _ref("Usage")}, in_answer)

    number, prompt = {"type": "number"}, {"prompt_token_ids": _GAPPED}
    entry = {"token": _TEXT, "logprob": number, "bytes": _IDS}
    for_chat = {"content": _list(_object(entry | {"top_logprobs": _list(_object(entry))}))}
    for_text = {"tokens": _list(_TEXT), "token_logprobs": _list(_any(number, _NULL)), "text_offset": _IDS}
    for_text["top_logprobs"] = _list(_any(_OBJECT | {"additionalProperties": number}, _NULL))
    counts = dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens", "nfe", "steps"), _COUNT)
    generation = dict.fromkeys(("id", "text", "full_text", "finish_reason"), _TEXT)
    generation |= {"token_ids": _IDS, "full_token_ids": _IDS, "nfe": _COUNT, "steps": _COUNT}
    load = dict.fromkeys(("running", "queue_depth", "capacity"), _COUNT)
    error = _object({"message": _TEXT, "type": _TEXT, "param": _any(_TEXT, _NULL), "code": _TEXT})
    return {
        "ChatCompletion": completion({"message": _ref("Message")}, for_chat, {}, prompt),
        "Completion": completion({"text": _TEXT}, for_text, prompt, {}),
        "Usage": _object(counts | {"prompt_tokens_details": _object({"cached_tokens": _COUNT})}),
        "Generation": _object(generation, {"ignored_fields": _list(_TEXT)}),
        "Tokens": _object({"tokens": _IDS, "count": _COUNT, "max_model_len": _COUNT}),
        "Model": _object({"id": _TEXT, "root": _TEXT, "created": _COUNT, "max_model_len": _COUNT}, {"parent": _TEXT}),
        "Health": _object({"status": _TEXT, **load, "rejections": _OBJECT}),
        "Error": _object({"error": error, "detail": _TEXT}),
    }


def _fields(options: Iterable[Option]) -> Json:
    """Each may be null, which is the same as leaving it out."""
    shapes = _SHAPES | {"decoding_strategy": {"enum": list(registry.strategy_names())}}
    fields = {}
    for each in options:
        limits = {"minimum": each.low, "maximum": each.high, "enum": list(each.choices) or None}
        shape = shapes.get(each.name, {}) if each.kind is None else {"type": _TYPES[each.kind]}
        shape = shape | {key: value for key, value in limits.items() if value is not None}
        default = {} if each.default is None else {"default": each.default}
        fields[each.name] = _any(shape, _NULL) | {"description": each.help} | default
    return fields


def _operation(name: str, summary: str, answer: Json, request: str | None = None) -> Json:
    responses = {"200": _response("The answer.", answer), "default": _response("Why there is none.", _ref("Error"))}
    body = {"requestBody": {"required": True, "content": _json(_ref(request))}} if request else {}
    return {"operationId": name, "summary": summary, **body, "responses": responses}


def _streaming(name: str, summary: str, answer: str) -> Json:
    operation = _operation(name, summary, _ref(answer), f"{answer}Request")
    events = _TEXT | {"description": "With stream: server-sent events of JSON, and then [DONE]."}
    operation["responses"]["200"]["content"]["text/event-stream"] = {"schema": events}
    return operation


def _response(description: str, schema: Json) -> Json:
    return {"description": description, "content": _json(schema)}


def _json(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}
