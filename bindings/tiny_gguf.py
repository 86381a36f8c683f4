"""Writes a small Llama with random weights as a GGUF file, for the bindings' tests of readers and buffers.

python3 bindings/tiny_gguf.py FILE
"""

import math
import random
import struct
import sys
from pathlib import Path

WIDTH = 64
LAYERS = 4
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
# GGUF's numbers for the types of values, and for the kinds of tokens.
U32, I32, F32, STRING, ARRAY = 4, 5, 6, 8, 9
UNKNOWN, CONTROL, BYTE = 2, 3, 6


def string(text: str) -> bytes:
    return struct.pack("<Q", len(text)) + text.encode()


def array(kind: int, items: list[bytes]) -> tuple[int, bytes]:
    return ARRAY, struct.pack("<IQ", kind, len(items)) + b"".join(items)


def keys() -> dict[str, tuple[int, bytes]]:
    counts = {
        "llama.block_count": LAYERS,
        "llama.context_length": 512,
        "llama.embedding_length": WIDTH,
        "llama.feed_forward_length": WIDTH,
        "llama.attention.head_count": 2,
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
    }
    kinds = [UNKNOWN, CONTROL, CONTROL] + [BYTE] * 256
    return {
        "general.architecture": (STRING, string("llama")),
        "llama.attention.layer_norm_rms_epsilon": (F32, struct.pack("<f", 1e-5)),
        "tokenizer.ggml.model": (STRING, string("llama")),
        "tokenizer.ggml.tokens": array(STRING, [string(token) for token in TOKENS]),
        "tokenizer.ggml.scores": array(F32, [struct.pack("<f", 0)] * len(TOKENS)),
        "tokenizer.ggml.token_type": array(I32, [struct.pack("<i", kind) for kind in kinds]),
        **{key: (U32, struct.pack("<I", count)) for key, count in counts.items()},
    }


def shapes() -> dict[str, list[int]]:
    """Innermost first."""
    tensors = {"token_embd": [WIDTH, len(TOKENS)], "output_norm": [WIDTH]}
    for layer in range(LAYERS):
        for name in ("attn_norm", "ffn_norm"):
            tensors[f"blk.{layer}.{name}"] = [WIDTH]
        for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
            tensors[f"blk.{layer}.{name}"] = [WIDTH, WIDTH]
    return tensors


def main() -> None:
    random.seed(1)
    header = b"GGUF" + struct.pack("<IQQ", 3, len(shapes()), len(keys()))
    for key, (kind, value) in keys().items():
        header += string(key) + struct.pack("<I", kind) + value
    data = b""
    for name, shape in shapes().items():
        header += string(f"{name}.weight") + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, 0, len(data))
        data += b"".join(struct.pack("<f", random.uniform(-1, 1)) for _ in range(math.prod(shape)))
    Path(sys.argv[1]).write_bytes(header + bytes(-len(header) % 32) + data)


main()
