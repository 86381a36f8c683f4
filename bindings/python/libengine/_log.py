"""Gives the library's messages to `logging`."""

import ctypes as c
import logging

from ._generated import CHOICES

logger = logging.getLogger("libengine")
logger.addHandler(logging.NullHandler())


@c.CFUNCTYPE(None, c.c_void_p, c.c_uint32, c.c_void_p, c.c_uint64)
def on_log(_user_data: int, level: int, message: int, length: int) -> None:
    severity = logging.WARNING if level == CHOICES["LOG"]["warning"] else logging.INFO
    logger.log(severity, c.string_at(message, length).decode())
