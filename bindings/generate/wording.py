"""The header's comments, as other languages' documentation."""

import re
import textwrap

from .header import Field, Kind

# What a binding's types already say, or what only C needs.
_C_ONLY = re.compile(
    r"Flags?[.:] ?|An ENGINE_\w+_ value(\.|:|,) ?|Begin with engine_\w+(;|, then) |Only `error`.* ever NULL\.|"
    r"Each text is a C string\.|^ENGINE_DEVICE_CPU.*|,? through engine_poll_text|"
    r" It is freed with the first\."
)


def plain(doc: str) -> str:
    doc = _C_ONLY.sub("", doc).replace("NULL:", "Unset:").replace("Flag, set", "Set").strip()
    doc = doc.replace("The next of a request's", "The rest of a request's").replace(" as C strings:", " as strings:")
    return doc[:1].upper() + doc[1:]


def comment(doc: str, prefix: str) -> list[str]:
    return textwrap.wrap(plain(doc), 120, initial_indent=prefix, subsequent_indent=prefix, break_long_words=False)


def in_writing_order(fields: list[Field]) -> list[Field]:
    """Bytes go last, so that no other setting can make their count longer than they are."""
    return sorted(fields, key=lambda field: field.kind is Kind.BYTES)
