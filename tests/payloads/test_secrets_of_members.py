"""A secret that a parent reads in a member's result is the parent's too."""

from django_deadletter import gather
from django_deadletter.models import Attempt
from django_deadletter.testing import run_jobs


def test_a_members_secret_is_masked_in_its_parents_error(flow):
    @flow
    def member(n):
        return {"password": "hunter2-of-a-member"}

    @flow
    def parent(n):
        (result,) = gather("all", member.enqueue).results()
        raise ValueError(f"refused {result.return_value['password']}")

    parent.enqueue(), run_jobs()

    assert Attempt.objects.get().message == "refused [redacted]"
