"""LangChain gives every run the callback handler that a registered context variable has."""

from contextvars import ContextVar
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tracers.context import register_configure_hook

from rescind.tools._running import current


class _Watcher(BaseCallbackHandler):
    raise_error = run_inline = True

    def on_chat_model_start(self, *_: Any, run_id: UUID, **__: Any) -> None:
        if running := current.get():
            running.request_began(run_id)

    def on_tool_start(self, *_: Any, run_id: UUID, **__: Any) -> None:
        # Until a model has been asked, it is the fenced tool itself that starts.
        if (running := current.get()) and running.delegated:
            running.tool_began(run_id)

    def on_llm_end(self, *_: Any, run_id: UUID, **__: Any) -> None:
        if running := current.get():
            running.ended(run_id)

    on_llm_start = on_chat_model_start
    on_llm_error = on_tool_end = on_tool_error = on_llm_end


_WATCHER = _Watcher()
_handler = ContextVar[BaseCallbackHandler | None]("rescind", default=None)
register_configure_hook(_handler, inheritable=True)


def watch() -> None:
    _handler.set(_WATCHER)
