"""`/v1/models` and `/v1/chat/completions` over a folder of memories, on Starlette and Uvicorn."""

import asyncio
import logging
import os
import secrets
import socket
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from jaxmem.data.progress import silent
from jaxmem.errors import InputError
from jaxmem.sampling.stream import DecodeRow
from jaxmem.serving.decoding import DecodeThread, Job
from jaxmem.serving.flushing import Flusher
from jaxmem.serving.guard import KEY_VARIABLE, check_access, is_loopback, require_key
from jaxmem.serving.new_messages import is_task, remember
from jaxmem.serving.protocol import (
    ApiError,
    ChatRequest,
    Completion,
    event,
    parse_request,
    token_usage,
)
from jaxmem.store.memory import Memory
from jaxmem.store.replies import NextReply
from jaxmem.store.texts import PromptTooLongError, ReplyText

MODELS = {"jaxmem": "hybrid", "jaxmem-weights": "weights"}
LARGEST_BODY = 1_000_000  # bytes
MOST_REQUESTS = 64  # being answered or waiting
_BODY_SECONDS, _SHUTDOWN_SECONDS = 30, 30
_OPEN_MEMORIES = 32
_log = logging.getLogger(__name__)


class _Piece(NamedTuple):
    text: str
    finish: str
    tokens: int


def _refusal(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, f"{error.detail}.")
    if isinstance(error, PromptTooLongError):
        return ApiError(400, str(error), "context_length_exceeded", "messages")
    _log.error("A request failed. %s", error, exc_info=not isinstance(error, InputError))
    return ApiError(500, "The server could not answer. Its log has the cause.")


async def _refused(_: HttpRequest, error: Exception) -> Response:
    refusal = _refusal(error)
    return JSONResponse(
        refusal.body, refusal.status, {"Retry-After": "1"} if refusal.status == 429 else None
    )


class _Admission:
    """Refuses a request before its body is read, and counts it until its reply has been sent."""

    def __init__(self, app: ASGIApp, key: str | None, any_host: bool) -> None:
        self._app, self._key, self._any_host, self._requests = app, key, any_host, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        try:
            check_access((http := HttpRequest(scope)).headers, self._key, any_host=self._any_host)
            if http.method == "POST" and self._requests >= MOST_REQUESTS:
                raise ApiError(429, "The queue is full. Try again shortly.", "rate_limit_exceeded")
        except ApiError as error:
            return await (await _refused(http, error))(scope, receive, send)
        self._requests += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self._requests -= 1


async def _body(http: HttpRequest) -> bytes:
    too_large = ApiError(
        413, f"A request may have up to {LARGEST_BODY:,} bytes.", "request_too_large"
    )
    if int(http.headers.get("content-length", 0)) > LARGEST_BODY:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in http.stream():
                if len(body := body + chunk) > LARGEST_BODY:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, "The request's body did not arrive.") from None
    return bytes(body)


class _ChatServer:
    def __init__(self, memory: Memory) -> None:
        self._memory, self._started = memory.with_report(silent), int(time.time())
        self._user = lru_cache(_OPEN_MEMORIES)(self._memory.user)

    @asynccontextmanager
    async def running(self, _: Starlette) -> AsyncIterator[None]:
        opened = self._memory.opened
        self._decoder = DecodeThread(opened.base.model, opened.settings.answering.batch)
        self._flusher, self._retrieval = Flusher(opened), ThreadPoolExecutor(1, "retrieval")
        try:
            yield
        finally:
            self._retrieval.shutdown(cancel_futures=True)
            self._decoder.close()
            self._flusher.close()

    def _described(self, name: str) -> dict[str, Any]:
        if name not in MODELS:
            raise ApiError(
                404, f"The models are {' and '.join(MODELS)}.", "model_not_found", "model"
            )
        return {"id": name, "object": "model", "created": self._started, "owned_by": "jaxmem"}

    async def models(self, _: HttpRequest) -> Response:
        return JSONResponse({"object": "list", "data": list(map(self._described, MODELS))})

    async def model(self, http: HttpRequest) -> Response:
        return JSONResponse(self._described(http.path_params["name"]))

    def _prepared(self, asked: ChatRequest, user: str | None) -> NextReply:
        """When this returns, the user's message is on the disk."""
        parsed = (message.parsed() for message in asked.messages)
        chat = [x for x in parsed if x.content or x.role != "assistant"]  # less any placeholder
        if not any(message.role == "user" for message in chat):
            raise ApiError(400, "A chat needs a message from the user.", param="messages")
        if user is not None and self._user(user).opened.folder.is_new():  # it was deleted
            self._user.cache_clear()
        memory = self._memory if user is None else self._user(user)
        agent = "none" if is_task(chat) else MODELS[asked.model]
        seed = secrets.randbits(32) if asked.seed is None else asked.seed
        request = (reply := memory.replier.assistant_request(chat, agent, seed)).request
        remember(memory, chat)
        self._flusher.later(memory)
        limits = filter(None, [asked.max_completion_tokens, asked.max_tokens])
        room = memory.opened.settings.answering.context_tokens - len(request.prompt)
        if reply.reader_tokens:
            return reply._replace(reader_tokens=min(limits, default=room))
        most, sampler = (
            min(min(limits, default=request.max_tokens), room),
            asked.sampler(request.sampler),
        )
        return reply._replace(request=request._replace(max_tokens=most, sampler=sampler))

    async def _pieces(self, reply: NextReply, stops: list[str]) -> AsyncGenerator[_Piece]:
        loop, arrived = asyncio.get_running_loop(), asyncio.Queue[_Piece | Exception]()
        text = ReplyText(self._memory.opened.base.tokenizer, stops, reply.reader_tokens)

        def update(row: DecodeRow | Exception) -> None:
            piece = (
                row
                if isinstance(row, Exception)
                else _Piece(text.more(row), row.finish, len(row.tokens))
            )
            loop.call_soon_threadsafe(arrived.put_nowait, piece)

        self._decoder.submit(job := Job(reply.request, update))
        try:
            with self._flusher.paused():
                while True:
                    if isinstance(piece := await arrived.get(), Exception):
                        raise _refusal(piece)
                    yield piece
                    if piece.finish:
                        return
        finally:
            job.cancelled = True

    async def complete(self, http: HttpRequest) -> Response:
        asked = parse_request(await _body(http))
        completion = Completion(self._described(asked.model)["id"])
        names = asked.user, asked.safety_identifier, http.headers.get("x-openwebui-user-id")
        if (user := next((name for name in names if name is not None), None)) == "":
            raise ApiError(400, "user is empty. Name one, or leave it out.", param="user")
        with self._flusher.paused():
            reply = await asyncio.wrap_future(self._retrieval.submit(self._prepared, asked, user))
        if asked.stream:
            events = self._events(asked, reply, completion)
            return StreamingResponse(
                events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"}
            )
        text = ""
        async with aclosing(self._pieces(reply, asked.stops)) as pieces:
            async for piece in pieces:
                text += piece.text
                if await http.is_disconnected():
                    break
        usage = token_usage(len(reply.request.prompt), piece.tokens)
        return JSONResponse(completion.whole(text, piece.finish, usage))

    async def _events(
        self, asked: ChatRequest, reply: NextReply, completion: Completion
    ) -> AsyncIterator[bytes]:
        yield event(completion.chunk({"role": "assistant", "content": ""}))
        try:
            async with aclosing(self._pieces(reply, asked.stops)) as pieces:
                async for piece in pieces:
                    if piece.text:
                        yield event(completion.chunk({"content": piece.text}))
        except ApiError as error:
            yield event(error.body)
            return
        yield event(completion.chunk({}, piece.finish))
        if asked.stream_options and asked.stream_options.include_usage:
            yield event(
                completion.usage_chunk(token_usage(len(reply.request.prompt), piece.tokens))
            )
        yield b"data: [DONE]\n\n"


def chat_app(memory: Memory, *, key: str | None = None, host: str = "127.0.0.1") -> Starlette:
    """Makes the endpoint as an ASGI application, for a server of your own.

    Args:
        memory: answers requests that name no user. Each user's memory is under its folder.
        key: the API key that every request must bring.
        host: the address that it will listen on. Any but loopback needs a key.

    Returns:
        The application. Its lifespan loads the model, and starts and stops its threads.
    """
    require_key(key, host)
    endpoint = _ChatServer(memory)
    routes = [
        Route("/v1/models", endpoint.models),
        Route("/v1/models/{name:path}", endpoint.model),
        Route("/v1/chat/completions", endpoint.complete, methods=["POST"]),
    ]
    return Starlette(
        routes=routes,
        middleware=[Middleware(_Admission, key, not is_loopback(host))],
        exception_handlers=dict.fromkeys(
            [ApiError, HTTPException, InputError, Exception], _refused
        ),
        lifespan=endpoint.running,
    )


def serve(
    memory: Memory,
    host: str = "127.0.0.1",
    port: int = 8000,
    *,
    key: str | None = None,
    ready: Callable[[str], object] = print,
) -> None:
    """Serves OpenAI's chat completions until Ctrl-C or SIGTERM.

    Args:
        memory: as for `chat_app`.
        host: the address to listen on. Any but loopback needs a key.
        port: 0 takes a free one.
        key: the API key. Without it, `$JAXMEM_API_KEY`.
        ready: is told the base URL, once the model is loaded.
    """
    key = (key or os.environ.get(KEY_VARIABLE, "")).strip()
    app = chat_app(memory, key=key, host=host)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error}.") from error
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_SHUTDOWN_SECONDS)
    with listener:
        memory.opened.base.start_loading().result()
        ready(f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/v1")
        uvicorn.Server(config).run([listener])
