"""Fuzz the reader, the parsers, the rules and the writer with atheris, under caps on time and memory.

    python -m tests.reliability.fuzz SECONDS FINDINGS_FOLDER [SEED_MODEL ...]

It goes on after a finding, and keeps the first input of each kind. The exit status is 1 if there was any.
"""

import os
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["circlefuse"]):
    import circlefuse.api  # noqa: F401

from tests.reliability.mutations import exercise, mutated, seeds

MEMORY_BYTES = 2 << 30
SECONDS_PER_INPUT = 5


class TooSlow(BaseException):
    pass


class Campaign:
    def __init__(self, seconds, folder):
        self.deadline = time.process_time() + seconds
        self.folder = folder
        self.counts = Counter()

    def attempt(self, data):
        signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS_PER_INPUT)
        try:
            self.counts["taken" if exercise(data) else "refused"] += 1
        except (Exception, TooSlow) as error:
            self.record(error, data)
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        if time.process_time() > self.deadline:
            print(f"{self.counts.total():,} inputs: {dict(self.counts)}", flush=True)
            os._exit(bool(self.counts.keys() - {"taken", "refused"}))  # libFuzzer never returns

    def record(self, error, data):
        cause = error.__cause__ or error
        frames = [f for f in traceback.extract_tb(cause.__traceback__) if "site-packages" not in f.filename]
        kind = f"{type(cause).__name__}-{Path(frames[-1].filename).stem}-{frames[-1].lineno}"
        if not self.counts[kind]:
            (self.folder / kind).write_bytes(data)
            print(f"{kind}: {error}"[:200], flush=True)
        self.counts[kind] += 1


def _too_slow(*_):
    raise TooSlow


def main(seconds, findings, *models):
    folder = Path(findings)
    corpus = Path(tempfile.mkdtemp(prefix="corpus-", dir=folder))
    for index, data in enumerate(seeds([Path(model) for model in models])):
        (corpus / str(index)).write_bytes(data)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGVTALRM, _too_slow)
    warnings.simplefilter("error")
    atheris.Setup(
        [sys.argv[0], str(corpus), "-max_len=100000", "-verbosity=0", "-mutate_depth=2", "-cross_over=0"],
        Campaign(float(seconds), folder).attempt,
        custom_mutator=lambda data, longest, seed: mutated(data, random.Random(seed))[:longest],
    )
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
