"""The plain values that pass between the database, the supervisor and its children."""

from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct, json


class Enqueuer(NamedTuple):
    """The job or the request that enqueues a job. Each field is a column of `Job`."""

    parent: int | None = None
    request: str | None = None
    request_id: str | None = None


class Claim(Struct, array_like=True, gc=False):
    """A job that one worker has claimed. Times are the database's, in seconds since the epoch."""

    id: int
    token: int
    task: str
    backend: str
    queue: str
    priority: int
    attempts: int
    worker: str
    shared_losses: int
    budget: str
    # Seconds of the retry window that were gone at `claimed_at`.
    window_used: float
    enqueued_at: float
    scheduled_at: float
    # When this attempt was due.
    due_at: float
    started_at: float
    claimed_at: float
    key_digest: str
    key_scope: str
    version: int
    has_effects: bool | int
    overrides: str
    order_digest: str
    limit_digest: str
    limits: str
    is_unique: bool | int
    cancel: str
    is_edited: bool | int
    is_brokered: bool | int
    # The task's own `retry_window` has ended while an outage held the job, so it must not run.
    is_expired: bool | int
    # These are None if they are large. The child that runs the job then reads them itself.
    payload: str | None
    metadata: str | None
    checkpoint: str | None
    secrets: str | None
    # The gate sets these two. The job's idempotency key has a `KeyUse`.
    key_was_used: bool = False
    # The job that has already succeeded with that key.
    duplicate_of: int | None = None


class Limits(Struct, omit_defaults=True, frozen=True, gc=False):
    """The part of a policy that the gate enforces. `rate` is starts in each `period`."""

    concurrency: int | None = None
    rate: int | None = None
    period: float = 0.0
    breaker: int | None = None
    services: tuple[str, ...] = ()
    # The `retry_window`, if the project has set it.
    window: float | None = None


@lru_cache(1000)
def limits_of(stored: str) -> Limits:
    return json.decode(stored, type=Limits) if stored else Limits()


class Failure(Struct, gc=False):
    """What went wrong in one attempt. All text is scrubbed and fit to store."""

    category: str
    reason: str
    error_type: str
    fingerprint: str
    code_version: str
    message: str = ""
    causes: str = ""
    traceback: str = ""
    retry_after: float | None = None


class Ending(StrEnum):
    """How an attempt ended. `store.outcomes` has the transition for each."""

    SUCCEED = "succeed"
    # The handler skipped the job, or a best-effort job failed for good.
    SKIP = "skip"
    # Another job has already succeeded with the idempotency key.
    DUPLICATE = "duplicate"
    RETRY = "retry"
    # The job has failed for good, and gets a dead letter.
    DIE = "die"
    # This worker lacks the task, so the job waits for another. The attempt does not count.
    DEFER = "defer"
    # The job goes back to its queue as if it had not been claimed.
    HAND_BACK = "hand_back"
    # The handler has come to a sleep, an event or a gather. The attempt does not count.
    WAIT = "wait"
    # It failed during an outage, and waits for the end of that. The attempt does not count.
    HOLD = "hold"
    # The job was lost together with others, and any of them may be the cause.
    SUSPECT = "suspect"
    # A person stopped the job while its handler ran, or before.
    CANCEL = "cancel"
    CANCEL_UNSTARTED = "cancel_unstarted"


class Symptom(StrEnum):
    """The kinds of failure that an outage is recognised by."""

    # A transient failure or a time-out, after which the job's policy allows it to run again.
    DOWN = "down"
    # One that has left an effect in doubt, which only a person can settle.
    DOUBT = "doubt"
    # A refused credential, of a job that could run again. Only a `breaker` that is set counts it.
    DENIED = "denied"


class Outcome(Struct, array_like=True, gc=False):
    """The end of one claim, with all that its transition writes."""

    id: int
    token: int
    ending: Ending
    result: str = ""
    reason: str = ""
    delay: float = 0.0
    budget: str = ""
    owner: str = ""
    failure: Failure | None = None
    # How long the attempt took.
    seconds: float = 0.0
    # An atomic job writes its own success, in the handler's transaction.
    is_recorded: bool = False
    # The `Limits` of the code that ran the job, as JSON, for a job that has some or has a symptom.
    limits: str | None = None
    # A person stopped the job. If it was being replayed, it still ends dead.
    is_cancelled: bool = False
    # For a success, the `KeyUse` to store with its idempotency key.
    key_use: str = ""
    # For a duplicate, the job that had succeeded with its key.
    original: int | None = None
    # What the attempt logged, scrubbed, if it has a failure or its task has `keep_log`.
    log: str = ""
    # For a success or a skip, the ids of the effects that the attempt has recorded as done.
    done_effects: tuple[int, ...] = ()
    symptom: Symptom | None = None
    # The job was not run, because its claim `is_expired`.
    is_expired: bool = False
    # For a wait, the id of the journal's entry.
    entry: int | None = None

    @property
    def own_failure(self) -> Failure | None:
        """The failure, unless it only records that the job was cancelled or has expired."""
        return None if self.is_cancelled or self.is_expired else self.failure


class SlotState(Struct, gc=False):
    """What one of a worker's threads is doing, as the worker's heartbeat reports it."""

    # "0.1" is the second thread of the first child. A replacement child keeps the name.
    name: str
    # Seconds since the thread last passed through its loop: idle, or between two jobs or steps.
    looped_ago: float
    job_id: int | None = None
    task: str = ""
    timeout: float | None = None
    # For how many seconds its job has been waiting for a database connection, if it is. No such
    # wait counts in `looped_ago`.
    waiting_for: float | None = None
