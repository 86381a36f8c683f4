"""Runs local language models inside your program. `libengine.types` has the settings and the results."""

from ._engine import Engine, gpus, plan, version
from ._hub import Download, fetch
from ._native import EngineError
from ._parse import ReplyError
from ._reader import ModelReader
from ._reply import Piece, Reply
from ._session import Restoring, Session
from ._tool import Tool
from ._tool_loop import CallResult, MaxRoundsError, ToolRun
from ._workers import Workers
from .chat import ChatMessage, ToolCall, ToolDefinition
from .types import Completion, Options, Request

__all__ = [
    "CallResult",
    "ChatMessage",
    "Completion",
    "Download",
    "Engine",
    "EngineError",
    "MaxRoundsError",
    "ModelReader",
    "Options",
    "Piece",
    "Reply",
    "ReplyError",
    "Request",
    "Restoring",
    "Session",
    "Tool",
    "ToolCall",
    "ToolDefinition",
    "ToolRun",
    "Workers",
    "fetch",
    "gpus",
    "plan",
    "version",
]
