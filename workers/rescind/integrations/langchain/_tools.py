"""Seeing how a LangChain tool really ended, since the framework makes messages of errors too."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool, StructuredTool, Tool
from langgraph.prebuilt.tool_node import ToolCallRequest

from rescind._values import Validated
from rescind.integrations._fencing import NEVER_RUN
from rescind.integrations.langchain._arguments import parsing_to
from rescind.tools._body import Handled


class Reached(BaseException):
    """The arguments were accepted after all. No tool node handles this."""


class Observed:
    """A request whose tool is a copy. That calls the original's own function, and notes how it ended."""

    def __init__(
        self, request: ToolCallRequest, admitted: Mapping[str, Any] | None = None, *, runs: bool = True
    ) -> None:
        tool = request.tool
        assert tool is not None
        self._runs, self._under_way, self._generator = runs, 0, False
        self._error: BaseException | None = None
        copy = tool.model_copy()
        vars(copy)["_run"] = self._plain(tool._run)
        if type(tool)._arun is not BaseTool._arun:
            vars(copy)["_arun"] = self._async(tool._arun)
        if isinstance(admitted, Validated):
            vars(copy)["_parse_input"] = parsing_to(admitted, tool)
        self.request = request.override(tool=copy)

    def judge(self, result: Any) -> Any:
        """Raises `Handled` for a message that stands for a failure."""
        if self._generator:
            raise Handled(NEVER_RUN, result)
        if isinstance(result, ToolMessage) and result.status == "error":
            abandoned = TimeoutError("the tool was still running") if self._under_way else None
            raise Handled(result.text, result) from abandoned or self._error
        return result

    def _plain(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def observed(*args: Any, **kwargs: Any) -> Any:
            with self:
                return self._note(function(*args, **kwargs))

        return observed

    def _async(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        async def observed(*args: Any, **kwargs: Any) -> Any:
            with self:
                return self._note(await function(*args, **kwargs))

        return observed

    def __enter__(self) -> None:
        if not self._runs:
            raise Reached
        self._under_way += 1

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._under_way -= 1
        self._error = error

    def _note(self, result: Any) -> Any:
        self._generator = inspect.isgenerator(result) or inspect.isasyncgen(result)
        return result


def runs_in_a_thread(tool: BaseTool) -> bool:
    if isinstance(tool, StructuredTool | Tool):
        return tool.coroutine is None
    return type(tool)._arun is BaseTool._arun


def is_ordinary(tool: BaseTool) -> bool:
    """Whether nothing of its own runs ahead of its function."""
    ways = (getattr(type(tool), name) for name in ("invoke", "ainvoke", "run", "arun"))
    return all(way.__module__.startswith("langchain_core.") for way in ways)
