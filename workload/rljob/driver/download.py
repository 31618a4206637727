"""Runs in the download pod, which fills the model cache between a job's preflight and its first GPU."""

import errno
import logging
import math
import os
import signal
import threading
from collections.abc import Callable
from typing import NoReturn

from rljob import background_loop
from rljob.driver.sync import SyncServer
from rljob.models.cache_filling import CacheFiller
from rljob.models.model_cache import CacheEntry
from rljob.runs.phases import PhaseTimer
from rljob_api.errors import Failure, Refusal
from rljob_api.launch import MODEL_CACHE_FOLDER, POD_IP, RESOLVED, SYNC_KEY
from rljob_api.outcome import AttemptResult, Outcome
from rljob_api.ports import Ports
from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec
from rljob_api.status import Resolved, ResolvedModelCache

log = logging.getLogger(__name__)
REPORT_SECONDS = 5
GIB = 2**30


def run(spec: RLJobSpec, exit_with: Callable[[Outcome], NoReturn]) -> Outcome:
    """Fills the cache, while the operator polls for progress as it does a driver's.

    The download may take any time, but stalls if nothing is written for spec.timeouts.startup.
    """
    resolved = Resolved.model_validate_json(os.environ[RESOLVED])
    listener = background_loop.listen(os.environ[POD_IP], Ports.from_env(os.environ).sync)
    server = SyncServer(listener, os.environ.pop(SYNC_KEY))
    signal.signal(signal.SIGTERM, _raise_terminated)
    os.umask(0o002)  # Jobs that share the cache may run as different users of one group.
    phases = PhaseTimer(
        spec, lambda name: server.publish(activity=name), lambda stall: exit_with(Outcome.from_error(stall))
    )
    phases.enter_startup(Reason.DOWNLOADING_MODEL)

    def report(message: str) -> None:
        if message != server.report.detail:
            log.info("%s", message)
            server.publish(detail=message)

    fill(resolved, bool(spec.model and spec.model.trust_remote_code), report, phases.mark_progress)
    return Outcome(result=AttemptResult.DONE, reason=Reason.COMPLETED, message="The model is in the cache.")


def fill(
    resolved: Resolved, trust_remote_code: bool, report: Callable[[str], None], progressed: Callable[[], None]
) -> None:
    """Puts the job's models and adapter into the cache. Another thread calls `report` and `progressed` meanwhile."""
    cache = resolved.model_cache
    assert cache
    fillers = []
    if cache.model and resolved.revision:
        fillers.append(CacheFiller(CacheEntry(cache.model, resolved.revision), trust_remote_code))
    if cache.adapter and cache.adapter_revision:
        fillers.append(CacheFiller(CacheEntry(cache.adapter, cache.adapter_revision, "adapter")))
    frozen = {(model.name, model.revision): model for model in resolved.frozen_models.values()}
    for (name, revision), model in frozen.items():
        if revision and (name, revision) != (cache.model, resolved.revision):
            fillers.append(CacheFiller(CacheEntry(name, revision), model.trust_remote_code))
    current = fillers[0]
    finished = threading.Event()

    def watch() -> None:
        last_written = None
        while not finished.wait(0 if last_written is None else REPORT_SECONDS):
            written = sum(filler.written_bytes() for filler in fillers)
            if written != last_written:
                progressed()
            last_written = written
            report(f"{current.describe()} into the claim {cache.claim}: {_share(written, cache.size_bytes)}.")

    threading.Thread(target=watch, name="progress", daemon=True).start()
    try:
        for current in fillers:
            current.fill()
    except (OSError, Failure) as error:
        raise _explain(error, cache) from error
    finally:
        finished.set()


def _share(written: int, total: int) -> str:
    percent = min(math.floor(100 * written / total), 99)
    return f"{percent}% of {total / GIB:.1f} GiB"


def _explain(error: OSError | Failure, cache: ResolvedModelCache) -> Failure:
    """Returns the error as a failure that names the cache's claim, if the cause is that volume."""
    cause = error if isinstance(error, OSError) else error.__cause__
    code = cause.errno if isinstance(cause, OSError) else None
    # The hub's Xet client gives only the text of the system's error.
    if any(os.strerror(full) in str(cause) for full in (errno.ENOSPC, errno.EDQUOT)):
        message = (
            f"The claim {cache.claim} filled up during the download. Expand it, or delete models from its folder "
            f"{MODEL_CACHE_FOLDER}, or set spec.modelCache.disabled."
        )
        return Failure(Reason.MODEL_CACHE_FULL, message, final=False)
    if code in (errno.EACCES, errno.EPERM, errno.EROFS):
        message = (
            f"User {os.getuid()} cannot write to the model cache on the claim {cache.claim} ({cause}). "
            "Name another claim in spec.modelCache, or set spec.modelCache.disabled."
        )
        return Refusal(Reason.STORAGE_NOT_WRITABLE, message)
    if isinstance(error, Failure):
        return error
    return Failure(Reason.STORAGE_UNREACHABLE, f"The model cache on the claim {cache.claim}: {error}", final=False)


def _raise_terminated(*_: object) -> NoReturn:
    """Unwinds the download, which releases its lease for the next pod at once."""
    raise Failure(Reason.TERMINATED, "The download was told to end.", final=False)
