"""What each process of a `ProcessPool` runs. This file is run as a script, and imports only the standard library."""

import json
import runpy
import signal
import sys


def serve(script: str) -> None:
    """Call a script's `answer` on the JSON arguments of each line of input, and print each result on a line."""
    for name in ("SIGINT", "SIGTERM", "SIGUSR1"):  # sent to a whole job, whose last update still needs its rewards
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    functions = runpy.run_path(script)
    if "prepare" in functions:
        functions["prepare"]()
    print(flush=True)
    for line in sys.stdin:
        reply = functions["answer"](*json.loads(line))
        print(json.dumps(reply, default=lambda blob: [blob.hex()]), flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
