import sys

import libengine

with libengine.Engine(model=sys.argv[1], quantize="q8_0", speculation="off") as engine:
    for line in sys.stdin:
        _, length, max_tokens, *tokens = map(int, line.split())
        replies = [
            engine.stream(tokens=tokens[start : start + length], max_tokens=max_tokens, temperature=0, ignore_eos=True)
            for start in range(0, len(tokens), length)
        ]
        for reply in replies:
            "".join(reply)
        print(sum(len(reply.result().tokens) for reply in replies), flush=True)
