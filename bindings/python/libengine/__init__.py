"""Runs local language models inside your program. `libengine.types` has the settings and the results."""

from ._engine import Engine, plan, version
from ._native import EngineError
from ._reply import Piece, Reply
from ._session import Restoring, Session
from .types import Completion, Options, Request

__all__ = ["Completion", "Engine", "EngineError", "Options", "Piece", "Reply", "Request", "Restoring", "Session", "plan", "version"]
