"""What the supervisor learns about the jobs that are next in line."""

from django_deadletter.models import Job
from django_deadletter.store import claims
from django_deadletter.worker.prefetch import Prefetch
from tests.support import inline
from tests.testapp import tasks


def test_a_suspect_counts_only_when_it_is_next_in_line(db):
    tasks.echo.enqueue()
    Job.objects.filter(pk=tasks.echo.enqueue().id).update(shared_losses=1)
    assert (claims.peek([]), claims.peek(["mail"])) == (0, None)
    inline.claim()
    assert claims.peek([]) == claims.peek(["default", "mail"]) == 1


def test_after_claiming_too_early_a_worker_claims_half_as_many_ahead_for_a_while():
    prefetch = Prefetch(slots=1)

    def ahead(now):
        prefetch.note_finished([0.0001] * 10, now)
        return prefetch.next_claim(held=1, now=now).limit

    assert ahead(now=1) == 40
    prefetch.note_unstarted(now=2)
    assert (ahead(now=2), ahead(now=3)) == (20, 40)


def test_slots_that_waited_for_a_long_request_still_get_jobs_ahead():
    prefetch = Prefetch(slots=1)
    prefetch.note_finished([0.0001] * 10, now=1)
    prefetch.request_seconds = 0.1
    assert prefetch.next_claim(held=1, now=1.1).limit == 40
    assert prefetch.next_claim(held=1, now=1.2) is None
