"""Runs a random sample of a folder's JSON Schemas through `engine-cli run`, and has Python's jsonschema judge each reply.

    python scripts/check-schemas.py ENGINE_CLI MODEL FOLDER COUNT

A tiny random model does best, as it goes everywhere that a grammar lets it. The exit status is 1 if a reply that was
reported to fit does not.
"""

import json
import random
import subprocess
import sys
from collections import Counter
from decimal import Decimal
from pathlib import Path
from typing import Any

import jsonschema

# A random model seldom closes a string or a list unless it is pushed to.
CLOSERS = {'"': 7, "]": 5, "}": 2, ",": 2}


def run(command: list[str], requests: list[dict[str, Any]]) -> list[Any]:
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    output = subprocess.run(command, input=lines.encode(), stdout=subprocess.PIPE, check=False).stdout
    results = sorted((json.loads(line) for line in output.splitlines()), key=lambda result: result["id"])
    assert len(results) == len(requests), "engine-cli ended early"
    return results


def fits(schema_text: str, reply: str) -> bool:
    """Numbers are read exactly, or 0.07 would be no multiple of 0.01."""
    schema, value = (json.loads(text, parse_float=Decimal) for text in (schema_text, reply))
    validator = jsonschema.validators.validator_for(schema)
    return bool(validator(schema, format_checker=validator.FORMAT_CHECKER).is_valid(value))


def outcome(schema_text: str, result: Any) -> str:
    if "error" in result:
        return "refused or failed"
    if result["finish_reason"] == "length":
        return "cut by max_tokens"
    is_said_to_fit = result["finish_reason"] == "stop"
    try:
        does_fit = fits(schema_text, result["text"])
    except Exception as cause:  # noqa: BLE001 - such as a pattern that Python cannot read
        result["schema_error"] = repr(cause)
        return "the judge failed"
    if is_said_to_fit:
        return "fits" if does_fit else "WRONGLY said to fit"
    return "wrongly said not to fit" if does_fit else "rightly said not to fit"


def main() -> None:
    cli, model, folder, count = sys.argv[1:]
    command = [cli, "run", model, "--device", "cpu", "--threads", "1", "--context", "4096"]
    paths = sorted(Path(folder).rglob("*.json"))
    random.Random(0).shuffle(paths)
    paths = paths[: int(count)]
    texts = [path.read_text(encoding="utf-8") for path in paths]

    closers = run(command, [{"id": index, "prompt": text, "max_tokens": 0} for index, text in enumerate(CLOSERS)])
    biases = {result["prompt_tokens"][-1]: bias for result, bias in zip(closers, CLOSERS.values(), strict=True)}
    settings = {"prompt": "Reply.", "temperature": 2, "max_tokens": 1000, "logit_bias": biases}
    requests = [
        {**settings, "id": seed, "seed": seed, "json_schema": json.loads(text)} for seed, text in enumerate(texts)
    ]

    outcomes: Counter[str] = Counter()
    for path, text, result in zip(paths, texts, run(command, requests), strict=True):
        name = outcome(text, result)
        outcomes[name] += 1
        if name not in ("fits", "cut by max_tokens"):
            cause = result.get("error") or result.get("schema_error") or result["text"]
            print(f"{name}: {path}: {cause!r:.300}", file=sys.stderr)
    for name, times in outcomes.most_common():
        print(f"{times:6} {times / len(paths):7.2%} {name}")
    sys.exit(outcomes["WRONGLY said to fit"] > 0)


if __name__ == "__main__":
    main()
