"""Runs cases in worker processes, and carries on when one crashes or hangs."""

import multiprocessing
import sys
import time
from collections import deque
from multiprocessing.connection import wait

import torch


def _serve(pipe, check):
    torch.set_num_threads(1)
    while case := pipe.recv():
        pipe.send(check(*case))


class _Worker:
    def __init__(self, check):
        # A forked worker inherits the imports, which take longer than most cases.
        context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, check), daemon=True)
        self.process.start()
        theirs.close()
        self.cases, self.since = deque(), 0.0

    def begin(self):
        self.since = time.monotonic()
        self.pipe.send(self.cases[0])

    def stop(self):
        self.process.kill()
        self.process.join()
        self.pipe.close()


def run(check, jobs, workers, seconds, patience):
    """Yields (case, status, detail, seconds) for `check(*case)`. The cases of a job share a worker, and its kernels."""
    jobs, busy, end = deque(jobs), [], time.monotonic() + seconds
    try:
        while (jobs or busy) and time.monotonic() < end:
            while jobs and len(busy) < workers:
                busy.append(_Worker(check))
                busy[-1].cases.extend(jobs.popleft())
                busy[-1].begin()
            ready = wait([worker.pipe for worker in busy], timeout=1)
            for worker in list(busy):
                spent = time.monotonic() - worker.since
                if worker.pipe not in ready and spent < patience:
                    continue
                try:
                    status, detail = worker.pipe.recv() if worker.pipe in ready else ("crash", "it did not finish")
                except (EOFError, OSError):
                    worker.process.join(5)
                    status, detail = "crash", f"the worker ended with code {worker.process.exitcode}"
                yield worker.cases.popleft(), status, detail, spent
                if status == "crash" and worker.cases:
                    jobs.appendleft(worker.cases)
                elif status != "crash" and (worker.cases or jobs):
                    worker.cases = worker.cases or deque(jobs.popleft())
                    worker.begin()
                    continue
                worker.stop()
                busy.remove(worker)
    finally:
        for worker in busy:
            worker.stop()
