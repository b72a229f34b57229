"""The service that takes jobs back from workers whose lease has ended."""

import time
from collections import Counter

from django.db import transaction
from msgspec.structs import replace

from ..core.records import Claim
from ..core.timings import timings
from ..errors import WorkerLost
from ..execution.endings import AttemptReport, decide
from ..execution.failures import describe_loss
from ..execution.logs import log_outcome
from ..execution.run import Host, Run
from ..policy.definitions import find_definition, from_settings_alone
from ..store import claims, counters, db, leases, outcomes
from .base import PolledService, RunResult


class Reaper(PolledService):
    name = "reaped"

    def __init__(self, own_worker: str | None) -> None:
        self._own_worker = own_worker

    def run(self) -> RunResult:
        return RunResult(reap(self._own_worker))


def wait_for_heartbeats() -> None:
    """Give workers time to renew their leases. A new reaper may start just as an outage ends."""
    if leases.lost():
        with db.transaction():  # On SQLite this waits for a long write to end.
            pass
        time.sleep(timings().reaper_grace)


def reap(own_worker: str | None = None) -> int:
    """
    Take back the jobs of every lost worker, and return how many there were.

    If the heartbeats of the reaper's own worker were held up, then the other workers' were too,
    and they get a whole lease to come back.
    """
    return sum(_reap_one(worker, own_worker) for worker in leases.lost())


def reap_if_lost(name: str) -> bool:
    """Take back one worker's jobs if its lease has ended, and return whether it had any."""
    return any(_reap_one(worker, None) for worker in leases.lost() if worker.name == name)


def _reap_one(worker: leases.Lost, own_worker: str | None) -> int:
    if own_worker and not leases.is_steady(own_worker):
        return 0
    held = claims.held_by(worker.name)
    run = None
    if len(held) != 1:
        endings = [decide(_report(worker, claim, is_shared=True), claim, None) for claim in held]
    elif (claim := held[0]).is_brokered:
        endings = [decide(_report(worker, claim), claim, find_definition(claim.task))]
    elif (since := claims.begin_reaping(claim)) is None:
        # The job is marked while its task is imported, because that may hang or kill the reaper.
        run = Run(claim, Host())
        definition = find_definition(claim.task)
        endings = [decide(_report(worker, claim), claim, definition)]
        claims.end_reaping(claim)
    elif since > timings().reaper_import_timeout:
        # The reaper that imported the task never came back, so the settings alone decide.
        endings = [decide(_report(worker, claim), claim, from_settings_alone(claim.task))]
    else:
        return 0

    with db.transaction():
        if own_worker and not leases.is_steady(own_worker):
            return 0
        if not leases.end_if_expired(worker.name, [claim.id for claim in held]):
            return 0
        # Take all or none. One job left for a later pass would look as if it had run alone.
        locked = claims.held_by(worker.name, lock=True)
        if {(c.id, c.token) for c in locked} != {(c.id, c.token) for c in held}:
            transaction.set_rollback(True, using=db.connection().alias)
            return 0
        outcomes.record(endings)
        counters.add(Counter(("reaped", claim.queue) for claim in held))
    for claim, outcome in zip(held, endings, strict=True):
        log_outcome(claim, outcome)
    if run:
        run.announce(endings[0])
    return len(held)


def _report(worker: leases.Lost, claim: Claim, is_shared: bool = False) -> AttemptReport:
    error = WorkerLost(f"The lease of worker {worker.name} ended.", reason="lease_ended")
    failure = replace(describe_loss(claim.task, error), code_version=worker.code_version)
    # The backoff runs from the last sign of life, so the lease counts towards it.
    now = db.now()
    lost_at = max(now - worker.silent_for, claim.claimed_at)
    seconds = lost_at - claim.claimed_at
    return AttemptReport.of_loss(failure, seconds, ago=now - lost_at, is_shared=is_shared)
