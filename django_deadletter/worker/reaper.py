"""Taking jobs back from workers whose lease has ended."""

import time

from django.db import transaction

from ..conf import config
from ..errors import WorkerLost
from ..execution.attempt import Host, Run
from ..execution.failures import describe_loss
from ..records import Ending, Outcome
from ..store import claims, db, leases, outcomes
from .logs import log_outcome


def let_workers_answer() -> None:
    """Before a new reaper's first pass: it may have started just as an outage ended."""
    if leases.lost():
        with db.transaction():  # On SQLite this waits for a long write to end.
            pass
        time.sleep(min(config().LEASE / 5, 1.0))


def reap(witness: str | None = None) -> int:
    """
    Returns how many jobs were taken back.

    `witness` is the reaper's own worker. If its heartbeats were held up, others' were too, and
    they get a whole lease to come back.
    """
    return sum(_reap_one(worker, witness) for worker in leases.lost())


def _reap_one(worker: leases.Lost, witness: str | None) -> int:
    held = claims.held_by(worker.name)
    now = db.now()
    runs = []
    # Outside the transaction, because a policy is the project's code.
    for claim in held:
        error = WorkerLost(f"The lease of worker {worker.name} ended.", reason="lease_ended")
        failure = describe_loss(claim.task, error)
        failure.code_version = worker.code_version
        run = Run(claim, Host())
        if len(held) > 1:
            outcome = Outcome(claim.id, claim.token, Ending.SUSPECT, failure=failure)
        else:
            # The backoff runs from the last sign of life, so the lease counts towards it.
            lost_at = max(now - worker.silent_for, claim.claimed_at)
            outcome = run.judge_loss(failure, lost_at - claim.claimed_at, ago=now - lost_at)
        runs.append((run, outcome))

    with db.transaction():
        if (witness and not leases.is_steady(witness)) or not leases.end_if_expired(worker.name):
            return 0
        # All or none: one job left for a later pass would look as if it had been alone.
        locked = claims.held_by(worker.name, lock=True)
        if {(c.id, c.token) for c in locked} != {(c.id, c.token) for c in held}:
            transaction.set_rollback(True, using=db.connection().alias)
            return 0
        outcomes.record([outcome for _, outcome in runs])
    for run, outcome in runs:
        log_outcome(run.claim, outcome)
        run.announce(outcome)
    return len(runs)
