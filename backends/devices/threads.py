"""Work that Ctrl-C must not strike in the middle of. Python runs signal handlers on the main thread only."""

import atexit
import os
import sys
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class _Job(Generic[T]):
    """A call for another thread. It has a plain lock, since an interrupt can leave a Future's or an Event's held."""

    def __init__(self, work: Callable[[], T]) -> None:
        self.work, self.results, self.errors = [work], list[T](), list[BaseException]()
        self.unfinished = threading.Lock()
        self.unfinished.acquire()

    def run(self) -> None:
        try:
            self.results.append(self.work.pop()())  # popped, so that the caller never finds its arrays still held
        except BaseException as error:
            self.errors.append(error)
        self.unfinished.release()

    def result(self) -> T:
        self.unfinished.acquire()
        if self.errors:
            raise self.errors.pop()
        return self.results.pop()


_queues: list[SimpleQueue[_Job[Any]]] = []  # the launcher's, once there is one


def _needs_thread() -> bool:
    """Only the main thread is interrupted. While Python is being torn down, no other thread can run."""
    return threading.current_thread() is threading.main_thread() and not sys.is_finalizing()


def _started(thread: threading.Thread) -> bool:
    try:
        thread.start()
    except RuntimeError:  # from Python 3.12 on, in an `atexit` handler
        return False
    return True


def in_background(work: Callable[[], T]) -> T:
    """`work()`, which may take long. Ctrl-C returns at once, and the process waits for the work before it exits."""
    job = _Job(work)
    if _needs_thread() and _started(threading.Thread(target=job.run, name="autodiff compiler")):
        return job.result()
    return work()


def uninterrupted(work: Callable[[], T]) -> T:
    """`work()`, on a thread that stays, since starting one takes longer than launching a program.

    Ctrl-C returns at once and leaves the work running. `wait` waits for it.
    """
    if _needs_thread() and not _queues:
        jobs: SimpleQueue[_Job[Any]] = SimpleQueue()
        if _started(threading.Thread(target=_serve, args=(jobs,), name="autodiff launcher", daemon=True)):
            _queues.append(jobs)
    if not (_needs_thread() and _queues):
        return work()
    _queues[0].put(job := _Job(work))
    return job.result()


def wait() -> None:
    """Return once all work given to `uninterrupted` has ended."""
    for jobs in () if sys.is_finalizing() else _queues:
        jobs.put(job := _Job(lambda: None))
        job.result()


def _serve(jobs: SimpleQueue[_Job[Any]]) -> None:
    while True:
        jobs.get().run()


atexit.register(wait)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_queues.clear)
