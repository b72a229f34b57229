"""What should become of jobs, in plain Python. `test_transitions` holds the queue to it."""

from dataclasses import dataclass

LIMIT = 2
FINISHED = ("succeeded", "skipped", "cancelled", "dead")
_STATE_AFTER = {
    "succeed": "succeeded",
    "skip": "skipped",
    "retry": "scheduled",
    "die": "dead",
    "defer": "scheduled",
    "hand_back": "waiting",
    "suspect": "waiting",
    "cancel": "cancelled",
    "cancel_unstarted": "cancelled",
}
_REFUNDED = ("defer", "hand_back", "cancel_unstarted")
_IN_HISTORY = ("retry", "die", "suspect", "cancel")


@dataclass
class Job:
    id: int
    task: str
    # "once" is an idempotency key, "turn" an ordering key, and "" is none.
    key: str
    # "waiting" is queued or blocked. Which of the two is the gate's own business.
    state: str
    attempts: int = 0
    history: int = 0
    replays: int = 0
    letter: str | None = None
    holds_key: bool = False
    holds_place: bool = False
    is_cancelled: bool = False


class Model:
    def __init__(self):
        self.jobs = {}
        # "queue", a task or None.
        self.paused = None

    def add(self, job_id, *fields):
        self.jobs[job_id] = Job(job_id, *fields)

    def where(self, **wanted):
        return [j for j in self.jobs.values() if all(getattr(j, n) == v for n, v in wanted.items())]

    def is_duplicate(self, job):
        return job.key == "once" and any(j.state == "succeeded" for j in self._rivals(job))

    def may_run(self, job):
        if job.state != "waiting":
            return False
        if job.is_cancelled:  # Only to be ended.
            return True
        rivals = self._rivals(job)
        is_ahead = (j.id < job.id and j.state not in FINISHED for j in rivals)
        return not (
            self.paused in ("queue", job.task)
            or self.is_duplicate(job)
            or any(j.holds_key for j in rivals)
            or (job.key == "turn" and not job.holds_key and any(is_ahead))
            or (job.task == "limited" and len(self.where(holds_place=True)) >= LIMIT)
        )

    def may_replay(self, job):
        is_taken = (j.state not in FINISHED or j.state == "succeeded" for j in self._rivals(job))
        return job.key != "once" or not any(is_taken)

    def start(self, job):
        job.state, job.attempts = "running", job.attempts + 1
        if not job.is_cancelled:
            job.holds_key, job.holds_place = True, job.task == "limited"

    def end(self, job, ending):
        if ending.startswith("cancel") and job.letter:
            ending = "die"
        job.state, job.holds_place = _STATE_AFTER[ending], False
        job.attempts -= ending in _REFUNDED
        job.history += ending in _IN_HISTORY
        if job.state in FINISHED:
            job.is_cancelled = False
            job.holds_key &= (job.key, job.state) == ("turn", "dead")
            job.letter = "open" if job.state == "dead" else job.letter and "resolved"

    def release(self, job):
        if self.may_replay(job):
            job.state, job.replays, job.letter = "waiting", job.replays + 1, "replaying"
        else:
            job.letter = "open"

    def _rivals(self, job):
        return [j for j in self.where(task=job.task, key=job.key) if job.key and j is not job]
