"""/tokenize and /detokenize, in vLLM's format. They also show the prompt that a chat request becomes."""

from starlette.responses import Response

from diffulex.server import openai
from diffulex.server.body import ADD_SPECIAL_TOKENS, Body
from diffulex.server.errors import invalid
from diffulex.server.responses import json_response
from diffulex.server.service import Service
from diffulex.text.prompts import encode_prompt


async def tokenize(body: Body, service: Service) -> Response:
    encoder, prompt, messages = service.encoder, body.take_bulk("prompt"), body.take_bulk("messages")
    if not (isinstance(prompt, str) if messages is None else prompt is None):
        raise invalid("prompt", "Send either prompt, as a string, or messages.")
    options = None if messages is None else openai.chat_options(body)
    special = body.take_option(ADD_SPECIAL_TOKENS)
    openai.check_rest(body)
    ids = await service.off_loop(
        lambda: encoder.chat(messages, options) if options else encoder.prompts([prompt], special)[0], body.size
    )
    return json_response({"tokens": ids, "count": len(ids), "max_model_len": encoder.config.max_model_len})


async def detokenize(body: Body, service: Service) -> Response:
    encoder, ids = service.encoder, body.take_bulk("tokens")
    if not isinstance(ids, list) or len(ids) > encoder.config.max_model_len:
        raise invalid("tokens", f"tokens must be a list of at most {encoder.config.max_model_len} token ids.")
    openai.check_rest(body)

    def decode() -> str:
        return encoder.decode(ids and encode_prompt(encoder.tokenizer, ids, encoder.config.model.vocab_size))

    return json_response({"prompt": await service.off_loop(decode, body.size)})
