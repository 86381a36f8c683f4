import sys

import libengine

with libengine.Engine(model=sys.argv[1]) as engine:
    for text in engine.stream(user_message="What is the capital of France?", max_tokens=64, temperature=0):
        print(text, end="", flush=True)
    print()
