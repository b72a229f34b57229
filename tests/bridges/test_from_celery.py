"""The workflows on the page about moving from Celery."""

import pytest

from django_deadletter.testing import run_jobs
from tests.support import docs

page = docs.run("docs/how-to/from-celery.md")
pytestmark = pytest.mark.django_db


def test_the_chain_passes_its_first_result_on():
    page.count_and_publish.enqueue("to be or not")
    assert [result.return_value for result in run_jobs()] == [None, 4, "Published 4 words"]


def test_the_chord_adds_up_its_members():
    page.count_book.enqueue(["to be", "or not to", "be"])
    assert [result.return_value for result in run_jobs()] == [6, 2, 3, 1]


def test_the_approval_ends_the_wait():
    page.publish_when_approved.enqueue(7)
    assert [result.status for result in run_jobs()] == ["READY"]
    page.approve(7, "editor")
    assert [result.return_value for result in run_jobs()] == ["Approved by editor"]
