"""Runs local language models inside your program. `libengine.types` has the settings and the results."""

from ._engine import Engine, gpus, plan, version
from ._native import EngineError
from ._reader import ModelReader
from ._reply import Piece, Reply
from ._session import Restoring, Session
from ._workers import Workers
from .types import Completion, Options, Request

__all__ = [
    "Completion",
    "Engine",
    "EngineError",
    "ModelReader",
    "Options",
    "Piece",
    "Reply",
    "Request",
    "Restoring",
    "Session",
    "Workers",
    "gpus",
    "plan",
    "version",
]
