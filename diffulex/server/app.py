"""The routes."""

from collections.abc import Callable
from typing import NoReturn, TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from diffulex.compat import server_routes as original
from diffulex.contract.errors import UsageError
from diffulex.profiler import Profiler, check_prefix
from diffulex.server import openai, playground, schema, tokens
from diffulex.server.body import Body
from diffulex.server.errors import HttpError
from diffulex.server.guard import Guard
from diffulex.server.responses import json_response
from diffulex.server.service import Service

T = TypeVar("T")


def create_app(service: Service) -> FastAPI:
    # No /docs: its page loads scripts from other hosts.
    app = FastAPI(openapi_url=None, exception_handlers={404: _not_found, 405: _wrong_method})
    app.add_middleware(Guard, service=service)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await openai.completions(Body(await request.body(), service), service)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        body = Body(await request.body(), service)
        return await (original.chat if original.asks_for_original(body) else openai.chat_completions)(body, service)

    @app.get("/v1/models")
    async def models() -> Response:
        return openai.models(service)

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return await tokens.tokenize(Body(await request.body(), service), service)

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return await tokens.detokenize(Body(await request.body(), service), service)

    @app.post("/generate")
    async def generate(request: Request) -> Response:
        return await original.generate(Body(await request.body(), service), service)

    @app.post("/start_profile")
    async def start_profile(request: Request) -> Response:
        profiler = _profiler(service)
        prefix = check_prefix(Body(await request.body() or b"{}", service).take("profile_prefix"))
        await _profile(service, lambda: profiler.start(prefix))
        return json_response({"status": "ok"})

    @app.post("/stop_profile")
    async def stop_profile() -> Response:
        await _profile(service, _profiler(service).stop)
        return json_response({"status": "ok"})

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

    @app.get("/")
    async def page() -> Response:
        return playground.page()

    @app.get("/playground/options")
    async def playground_options() -> Response:
        return playground.options(service)

    @app.post("/playground/run")
    async def playground_run(request: Request) -> Response:
        return await playground.run(Body(await request.body(), service), service)

    return app


def _profiler(service: Service) -> Profiler:
    if service.profiler is None:
        raise HttpError("not_found", "Profiling is off. Start the server with --torch-profiler-dir FOLDER.")
    return service.profiler


async def _profile(service: Service, task: Callable[[], T]) -> T:
    try:
        return await service.between_steps(task)
    except UsageError as error:
        raise HttpError("conflict", str(error)) from None
    except (OSError, RuntimeError) as error:
        raise HttpError("error", f"The profiler failed: {error}") from None


async def _not_found(request: Request, _: Exception) -> NoReturn:
    raise HttpError("not_found", f"There is no route {request.url.path}.")


async def _wrong_method(request: Request, _: Exception) -> NoReturn:
    raise HttpError("method_not_allowed", f"{request.url.path} does not take {request.method}.")
