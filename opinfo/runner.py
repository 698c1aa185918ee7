"""Spreading jobs over worker processes, any of which may crash or hang."""

from __future__ import annotations

import contextlib
import dataclasses
import multiprocessing
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from multiprocessing.connection import Connection

from opinfo.judge import CRASH, Job, Result, judge, quiet_worker

Judge = Callable[[Job], list[Result]]


def _serve(pipe: Connection, work: Judge) -> None:
    quiet_worker()
    with contextlib.suppress(EOFError):
        while True:
            pipe.send(work(pipe.recv()))


class _Worker:
    def __init__(self, work: Judge, patience: float) -> None:
        self.work, self.patience = work, patience
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, self.work), daemon=True)
        self.process.start()
        theirs.close()

    def stop(self) -> None:
        self.process.kill()
        self.process.join()

    def run(self, job: Job) -> list[Result]:
        try:
            self.pipe.send(job)
            if self.pipe.poll(self.patience):
                return self.pipe.recv()
            cause = f"no answer in {self.patience} s"
        except (EOFError, ConnectionError):
            self.process.join()
            cause = f"the process ended with code {self.process.exitcode}"
        self.stop()
        self._start()
        if len(job.numbers) == 1:
            return [Result(job, CRASH, cause)]
        return [result for number in job.numbers for result in self.run(dataclasses.replace(job, numbers=(number,)))]


def run_jobs(jobs: Sequence[Job], workers: int, patience: float = 300, work: Judge = judge) -> Iterator[Result]:
    pool = [_Worker(work, patience) for _ in range(min(workers, len(jobs)))]
    idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
    for worker in pool:
        idle.put(worker)

    def run(job: Job) -> list[Result]:
        worker = idle.get()
        try:
            return worker.run(job)
        finally:
            idle.put(worker)

    threads = ThreadPoolExecutor(workers)
    try:
        for finished in as_completed([threads.submit(run, job) for job in jobs]):
            yield from finished.result()
    finally:
        threads.shutdown(cancel_futures=True)
        for worker in pool:
            worker.pipe.close()  # which tells it to end
        deadline = time.monotonic() + 2
        for worker in pool:
            worker.process.join(max(deadline - time.monotonic(), 0))
            worker.stop()
