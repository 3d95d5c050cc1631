"""The worker's side: calls functions for the parent until it hangs up."""

import os
import pickle
import sys


def serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # runtimes print from native code
    while True:
        try:
            function, args, kwargs = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        reply: tuple[str | None, object]
        try:
            reply = None, function(*args, **kwargs)
        except Exception as error:
            reply = " ".join(str(error).split())[:300] or type(error).__name__, None
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    serve()
