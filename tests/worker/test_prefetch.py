"""What the supervisor learns about the jobs that are next in line."""

from django_deadletter.models import Job
from django_deadletter.store import claims
from tests.support import inline
from tests.testapp import tasks


def test_a_suspect_counts_only_when_it_is_next_in_line(db):
    tasks.echo.enqueue()
    Job.objects.filter(pk=tasks.echo.enqueue().id).update(shared_losses=1)
    assert (claims.peek([]), claims.peek(["mail"])) == (0, None)
    inline.claim()
    assert claims.peek([]) == claims.peek(["default", "mail"]) == 1
