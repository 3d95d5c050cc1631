"""Running a batch. Each model is worked on in a child process, so that a bad one cannot stop the rest."""

import math
import pickle  # only between this process and its own children
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeAlias

import cloudpickle

from circlefuse.batch.planning import Job, Plan
from circlefuse.errors import CirclefuseError, UsageError, WriteError, about
from circlefuse.formats.files import open_source, write_file
from circlefuse.limits import Limits, current_limits, limited
from circlefuse.runtimes.worker import RunError, Worker

Report: TypeAlias = dict[str, Any]
Work: TypeAlias = Callable[[Path, Path], Report]
"""Reads the first path and writes the second."""


class Outcome(NamedTuple):
    """What became of one model of many: its report, or the error that stopped it."""

    source: Path
    output: Path
    report: Report | None
    error: CirclefuseError | None
    """If set, there is no report and nothing was written."""


def run_batch(plan: Plan, work: Work, processes: int, progress: Callable[[int, int], None]) -> list[Outcome]:
    """Do `work` for each job. `progress` is told how many are done, and of how many."""
    packed, limits, jobs = _packed(work), current_limits(), plan.distinct_jobs
    count, idle = min(processes, len(jobs)), SimpleQueue[Worker]()

    def attempt(job: Job, draft: Path) -> Report | CirclefuseError:
        worker = idle.get()
        try:
            with limited(memory=math.inf):  # the limits are for the model's runs, inside that process
                answer = worker.call(_work_in_child, packed, job.source, draft, limits)
            if not isinstance(answer, CirclefuseError):
                _publish(draft, job.output)
            return answer
        except (CirclefuseError, RunError) as error:
            return error if isinstance(error, WriteError) else CirclefuseError(f"{job.source}: {error}")
        finally:
            idle.put(worker)

    with ExitStack() as stack:  # unwinds in reverse: no new work, then the workers, the threads and the drafts
        drafts = Path(stack.enter_context(_draft_folder(plan.folder)))
        pool = stack.enter_context(ThreadPoolExecutor(count))
        for _ in range(count):
            idle.put(stack.enter_context(Worker(math.inf)))
        stack.callback(pool.shutdown, wait=False, cancel_futures=True)
        futures = {
            job.identity: pool.submit(attempt, job, drafts / f"{index}{job.output.suffix}")
            for index, job in enumerate(jobs)
        }
        progress(0, len(jobs))
        for done, _ in enumerate(as_completed(futures.values()), 1):
            progress(done, len(jobs))
    return [_outcome(job, futures[job.identity].result()) for job in plan.jobs]


def _outcome(job: Job, answer: Report | CirclefuseError) -> Outcome:
    if isinstance(answer, CirclefuseError):
        return Outcome(job.source, job.output, None, answer)
    return Outcome(job.source, job.output, answer, None)


def _packed(work: Work) -> bytes:
    """The work as bytes for a child. Users' targets and rules hold lambdas, which plain pickle refuses."""
    try:
        return bytes(cloudpickle.dumps(work))
    except (TypeError, pickle.PicklingError) as error:
        raise UsageError(f"the options cannot be sent to another process: {error}") from None


def _work_in_child(packed: bytes, source: Path, draft: Path, limits: Limits) -> Report | CirclefuseError:
    work: Work = pickle.loads(packed)
    try:
        with about(source), limited(**limits._asdict()):
            return work(source, draft)
    except CirclefuseError as error:
        return error


def _draft_folder(folder: Path) -> "tempfile.TemporaryDirectory[str]":
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix=".circlefuse-", dir=folder, ignore_cleanup_errors=True)
    except OSError as error:
        raise WriteError(f"cannot write into the folder {folder}: {(error.strerror or '').lower()}") from None


def _publish(draft: Path, output: Path) -> None:
    """Write the output as a single run does. A rename would replace a link, and lose the old file's mode."""
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise WriteError(f"cannot write {output}: {(error.strerror or '').lower()}") from None
    write_file(output, [open_source(draft).blob])
    with suppress(OSError):  # then it goes with its folder
        draft.unlink()
