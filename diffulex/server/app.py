"""The routes."""

from collections.abc import Callable
from typing import NoReturn

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from diffulex.contract.errors import UsageError, unknown
from diffulex.profiler import Profiler, check_prefix
from diffulex.server import openai, original, playground, schema, tokens
from diffulex.server.body import Body
from diffulex.server.errors import HttpError
from diffulex.server.guard import Guard
from diffulex.server.responses import json_response
from diffulex.server.service import Service

_POSTS = {
    "/v1/completions": openai.completions,
    "/v1/chat/completions": original.either_chat,
    "/tokenize": tokens.tokenize,
    "/detokenize": tokens.detokenize,
    "/generate": original.generate,
    "/playground/run": playground.run,
}


def create_app(service: Service, address: str) -> FastAPI:
    """`address` is the one that the server listens on."""
    # No /docs: its page loads scripts from other hosts.
    app = FastAPI(openapi_url=None, exception_handlers={404: _not_found, 405: _wrong_method})
    app.add_middleware(Guard, service=service, address=address)
    app.add_middleware(
        CORSMiddleware, allow_origins=service.options.allowed_origins, allow_methods=["*"], allow_headers=["*"]
    )

    async def post(request: Request) -> Response:
        return await _POSTS[request.scope["route"].path](Body(await request.body(), service), service)

    for path in _POSTS:
        app.post(path)(post)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": openai.models(service)})

    @app.get("/v1/models/{model:path}")
    async def one_model(model: str) -> Response:
        listed = {each["id"]: each for each in openai.models(service)}
        if model not in listed:
            raise HttpError("not_found", str(unknown("model", model, listed)), "model")
        return json_response(listed[model])

    @app.post("/start_profile")
    async def start_profile(request: Request) -> Response:
        profiler = _profiler(service)
        prefix = check_prefix(Body(await request.body() or b"{}", service).take("profile_prefix"))
        return await _profile(service, lambda: profiler.start(prefix))

    @app.post("/stop_profile")
    async def stop_profile() -> Response:
        return await _profile(service, _profiler(service).stop)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        report = {
            "status": service.state,
            "running": service.metrics.stats.running,
            "queue_depth": service.queue_depth,
            "capacity": service.capacity,
            "rejections": service.metrics.rejections,
        }
        return json_response(report, 200 if service.state == "ready" else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/openapi.json")
    async def openapi() -> Response:
        return json_response(schema.document(service))

    app.get("/")(playground.page)

    @app.get("/playground/options")
    async def playground_options() -> Response:
        return playground.options(service)

    return app


def _profiler(service: Service) -> Profiler:
    if service.profiler is None:
        raise HttpError("not_found", "Profiling is off. Start the server with --torch-profiler-dir FOLDER.")
    return service.profiler


async def _profile(service: Service, task: Callable[[], object]) -> Response:
    try:
        await service.between_steps(task)
    except UsageError as error:
        raise HttpError("conflict", str(error)) from None
    except (OSError, RuntimeError) as error:
        raise HttpError("error", f"The profiler failed: {error}") from None
    return json_response({"status": "ok"})


async def _not_found(request: Request, _: Exception) -> NoReturn:
    raise HttpError("not_found", f"There is no route {request.url.path}.")


async def _wrong_method(request: Request, _: Exception) -> NoReturn:
    raise HttpError("method_not_allowed", f"{request.url.path} does not take {request.method}.")
