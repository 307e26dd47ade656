"""Runs a target on one seed after another, and collects its faults."""

import random
import resource
import signal
import time
import traceback
import warnings
from collections import Counter
from contextlib import contextmanager

import psutil
import torch

SPARE_BYTES = 2 << 30  # of address space, beyond what the process has already
SLOW, HUNG = 3, 120  # CPU seconds for one input. The second leaves time to compile kernels


class Campaign:
    """Faults that are raised in one place count as one kind, of which the first is kept."""

    def __init__(self, target, folder):
        self.target, self.folder = target, folder
        self.tried, self.accepted, self.counts, self.examples = 0, 0, Counter(), {}

    def run(self, seeds, seconds):
        stop = time.process_time() + seconds
        with _capped_memory(), warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)  # NumPy's, of overflow and NaN
            for seed in seeds:
                self._try(seed)
                if time.process_time() > stop:
                    break

    def summary(self):
        share = self.accepted / self.tried
        return f"{self.tried:,} inputs, {share:.0%} accepted, {self.counts.total():,} faults"

    def faults(self):
        return [f"{self.counts[kind]:,} like {example}" for kind, example in self.examples.items()]

    def _try(self, seed):
        (self.folder / "seed").write_text(str(seed))  # in case the process dies
        torch.manual_seed(seed)
        made, self.tried = self.target.make(random.Random(seed)), self.tried + 1
        try:
            is_accepted, seconds = self._timed(made)
            if seconds > SLOW:
                assert self._timed(made)[1] <= SLOW, "slow, even with its kernels compiled"
            self.accepted += is_accepted
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            kind = type(error), place.filename, place.lineno
            self.counts[kind] += 1
            self.examples.setdefault(kind, f"seed {seed}: {made!r:.3000}\n{traceback.format_exc(-4)}")

    def _timed(self, made):
        start = time.process_time()
        with _alarm():
            return self.target.check(made, self.folder), time.process_time() - start


@contextmanager
def _capped_memory():
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + SPARE_BYTES, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@contextmanager
def _alarm():
    def ring(*_):
        raise AssertionError(f"no answer in {HUNG} CPU seconds")

    before = signal.signal(signal.SIGPROF, ring)
    signal.setitimer(signal.ITIMER_PROF, HUNG)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
