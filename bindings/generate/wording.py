"""The header's comments, as other languages' documentation."""

import re
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from .header import Field, Header, Kind, Struct

# What a binding's types already say, or what only C needs.
_C_ONLY = re.compile(
    r"Flags?[.:] ?|An ENGINE_\w+_ value(\.|:|,) ?|Begin with engine_\w+(;|, then) |Only `error`.* ever NULL\.|"
    r"Each text is a C string\.|^ENGINE_DEVICE_CPU.*|,? through engine_poll_event|"
    r" It is freed with the first\."
)
# What the header tells in terms of pointers, counts and statuses, and how it is in every binding.
_IN_A_BINDING = {
    "A list like `stop`, of up to": "Up to",
    "A list like `stop`. A repeat cannot span a token that contains one.": "Texts that end a repeat for DRY.",
    "A list like `stop`.": "The answer is one of these texts.",
    "the `top_count` likeliest tokens at each of the `token_count` positions": "the likeliest tokens at each position",
    "The completion's `status` and `error` say why.": "It is reported as an error, which says why.",
    "ENGINE_DEVICE_CUDA or ENGINE_DEVICE_VULKAN. ": "",
    "The ENGINE_POOLING_ value": "The pooling",
    "; see EngineInfo": "; engine_info tells which",
}
# Words that tell whose field a name later in the same clause is.
_OWNERS = {"completion's": "Completion", "request with": "Request", "request has": "Request", "option": "Options"}
_NAME = re.compile(r"`(?P<member>\w+)`|\bENGINE_(?P<constant>\w+)|\b(?P<function>engine_\w+)")


@dataclass(frozen=True)
class Spelling:
    """How a binding writes the names that the header's comments mention. All come out between backticks."""

    field: Callable[[Struct, Field], str]
    # Takes a group and a short name, such as FINISH and `end_token`.
    choice: Callable[[str, str], str]
    # By C name. Comments mention engine_info, engine_gpu, engine_unpin and engine_adapter_load.
    functions: Mapping[str, str]
    minus_infinity: str
    # Opens the sentence that gives a setting's default.
    unset: str = "Unset"
    can_step: bool = True


def _field_name(member: str, owners: list[Struct], spelling: Spelling) -> str:
    """A word that is no struct's member, such as `CUcontext`, stays."""
    names = (spelling.field(struct, field) for struct in owners for field in struct.fields if field.member == member)
    return next(names, member)


def _choice_name(constant: str, header: Header, spelling: Spelling) -> str:
    for group, choices in header.choices.items():
        for choice in choices:
            if constant == f"{group}_{choice.name.upper()}":
                return spelling.choice(group, choice.name)
    raise ValueError(f"the bindings have no word for ENGINE_{constant}; add its sentence to wording.py")


def reworded(doc: str, header: Header, spelling: Spelling, struct: Struct | None = None) -> str:
    """A comment in a binding's own names and defaults, ready for `comment`. `struct` is the one that it is in."""

    def rename(match: re.Match[str]) -> str:
        if match["function"]:
            return f"`{spelling.functions[match['function']]}`"
        if match["constant"]:
            return f"`{_choice_name(match['constant'], header, spelling)}`"
        clause = re.split(r"[.:;] ", match.string[: match.start()])[-1]
        named = [owner for words, owner in _OWNERS.items() if words in clause]
        owners = sorted(header.public_structs, key=lambda each: (each.name not in named, each is not struct))
        return f"`{_field_name(match['member'], owners, spelling)}`"

    for in_c, in_binding in _IN_A_BINDING.items():
        doc = doc.replace(in_c, in_binding)
    duty = "Unset: 100. With 0, you step." if spelling.can_step else "Unset: 100."
    doc = plain(doc).replace("0, the default: you step.", duty).replace("Unset:", f"{spelling.unset}:")
    # The names that follow these words are keys in JSON, which no binding respells.
    ours, shape, keys = doc.partition("in the OpenAI shape")
    return _NAME.sub(rename, ours).replace("-INFINITY", f"`{spelling.minus_infinity}`") + shape + keys


def plain(doc: str) -> str:
    doc = _C_ONLY.sub("", doc).replace("NULL:", "Unset:").replace("Flag, set", "Set").strip()
    doc = doc.replace("The next of a request's", "The rest of a request's").replace(" as C strings:", " as strings:")
    return doc[:1].upper() + doc[1:]


def comment(doc: str, prefix: str) -> list[str]:
    return textwrap.wrap(plain(doc), 120, initial_indent=prefix, subsequent_indent=prefix, break_long_words=False)


def in_writing_order(fields: list[Field]) -> list[Field]:
    """Bytes go last, so that no other setting can make their count longer than they are."""
    return sorted(fields, key=lambda field: field.kind is Kind.BYTES)
