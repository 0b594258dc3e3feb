"""The routes."""

import asyncio
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import Send

from .chat import Chat
from .completions import Completions
from .embeddings import Embedder, EmbeddingFields
from .errors import Refusal, as_refusal
from .exchange import Exchange, Places, answer, send_json
from .fields import unknown_model
from .guard import bearer
from .model import TextModel
from .reply import Reply
from .responses import Responses

_TEXT_ROUTES: dict[str, Callable[[TextModel, bytes], Reply]] = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Completions,
    "/v1/responses": Responses,
}
_EMBEDDINGS = "/v1/embeddings"


def text_app(model: TextModel, most_answers: int) -> FastAPI:
    app = _app(model.name, [_EMBEDDINGS], "generates text, and gives no embeddings")
    places, threads = Places(most_answers), ThreadPoolExecutor(4)

    async def generate(request: Request) -> Response:
        kind, key = _TEXT_ROUTES[request.scope["path"]], bearer(request.headers)
        return Exchange(
            lambda body, send: answer(partial(kind, model, body), key, places, threads, send)
        )

    for path in _TEXT_ROUTES:
        app.post(path)(generate)
    return app


def embedding_app(embedder: Embedder, most_requests: int) -> FastAPI:
    app = _app(embedder.name, _TEXT_ROUTES, "gives embeddings, and generates no text")
    places = Places(most_requests)

    async def respond(body: bytes, send: Send) -> None:
        with places.take(1):
            fields = await asyncio.to_thread(EmbeddingFields.read, body, embedder.name)
            await send_json(await embedder.embed(fields), send)

    @app.post(_EMBEDDINGS)
    async def embed() -> Response:
        return Exchange(respond)

    return app


def _app(name: str, refused: Collection[str], reason: str) -> FastAPI:
    app = FastAPI(openapi_url=None)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "torch-cpuops"}

    @app.get("/health")
    async def health() -> Any:
        return {"status": "ok"}

    @app.get("/v1/models")
    async def models() -> Any:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{asked:path}")
    async def model(asked: str) -> Any:
        if asked != name:
            raise unknown_model(404, asked, name)
        return card

    async def refuse() -> Response:
        raise Refusal(400, f"the model '{name}' {reason}", param="model")

    async def handle(_: Request, error: Exception) -> Response:
        return as_refusal(error).response()

    for path in refused:
        app.post(path)(refuse)
    for kind in (Refusal, HTTPException):
        app.add_exception_handler(kind, handle)
    return app
