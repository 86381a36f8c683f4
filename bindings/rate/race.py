"""Times the same workloads through each binding, in turns, and prints each one's rate as a share of C's:
the median over the rounds, with its standard error.

Each program reads lines of `requests prompt_length max_tokens token...`, runs those requests at once with streaming on,
and prints how many tokens they made.
"""

import argparse
import math
import random
import statistics
import time
from pathlib import Path
from subprocess import PIPE, Popen

PROGRAMS = {
    "C": ["./rate-c"],
    "C++": ["./rate-cpp"],
    "Go": ["./rate-go"],
    "Node": ["node", "rate.js"],
    "Python": ["venv/bin/python", "rate.py"],
    "C#": ["dotnet", "csharp/Rate.dll"],
}
Program = Popen[str]


def tokens(count: int) -> list[int]:
    return [random.randrange(20, 250) for _ in range(count)]


def seconds(program: Program, prompts: list[list[int]], max_tokens: int) -> float:
    assert program.stdin and program.stdout
    numbers = [len(prompts), len(prompts[0]), max_tokens, *(token for prompt in prompts for token in prompt)]
    line = " ".join(map(str, numbers))
    start = time.perf_counter()
    print(line, file=program.stdin, flush=True)
    made = program.stdout.readline()
    elapsed = time.perf_counter() - start
    if made.strip() != str(len(prompts) * max_tokens):
        raise SystemExit(f"{program.args!r} answered {made!r}")
    return elapsed


def decode(program: Program) -> float:
    prompt = tokens(16)
    seconds(program, [prompt], 1)
    return 64 / seconds(program, [[*prompt, 20]], 64)


def crowd(program: Program) -> float:
    return 32 * 32 / seconds(program, [tokens(32) for _ in range(32)], 33)


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench-bindings")
    parser.add_argument("--programs", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--model", type=Path, help="float weights are quantized to Q8_0; the default is SmolLM2-135M")
    parser.add_argument(
        "--rounds", type=int, default=7, help="of `crowd`; `decode` is shorter, and runs twice as often"
    )
    arguments = parser.parse_args()
    programs = {
        name: Popen([*command, arguments.model.resolve()], stdin=PIPE, stdout=PIPE, cwd=arguments.programs, text=True)
        for name, command in PROGRAMS.items()
    }
    for program in programs.values():
        decode(program)
    for workload, rounds in ((decode, 2 * arguments.rounds), (crowd, arguments.rounds)):
        rates: dict[str, list[float]] = {name: [] for name in programs}
        for _ in range(rounds):
            for name in random.sample(list(programs), len(programs)):
                rates[name].append(workload(programs[name]))
        for name, own in rates.items():
            logs = [math.log(ours / theirs) for ours, theirs in zip(own, rates["C"], strict=True)]
            share, error = math.exp(statistics.median(logs)), 1.25 * statistics.stdev(logs) / math.sqrt(rounds)
            print(f"{workload.__name__:7}{name:7}{statistics.median(own):7.0f} tokens/s {share:7.1%} ± {error:.1%}")
    for program in programs.values():
        program.communicate()


if __name__ == "__main__":
    main()
