"""What a request does to the job that waits under its `unique_key`."""

import threading
from datetime import timedelta

import pytest
from django.db import connection
from django.utils import timezone

from django_deadletter import enqueue_many, task
from django_deadletter.core.compat import signals
from django_deadletter.models import Job, Key, Tag
from django_deadletter.payloads.arguments import Arguments
from django_deadletter.store import db, pauses
from django_deadletter.store.picking.picker import Picker
from django_deadletter.testing import run_jobs
from tests.support import inline


@task(unique_key="{product}", tags=lambda cents, **others: f"cents:{cents}" if cents else None)
def set_price(product, cents, shop="a", password=""):
    return [cents, password]


class Counts:
    calls = 0

    def capture(self, task):
        Counts.calls += 1
        return {"call": Counts.calls}


@pytest.fixture
def given(settings, db):
    def set_policy(**options):
        settings.DEADLETTER = {"OVERRIDES": {set_price.module_path: options}}

    return set_policy


def prices():
    jobs = Job.objects.order_by("pk")
    return [Arguments.load(job.payload, job.secrets).by_name()["cents"] for job in jobs]


def in_days(days):
    return set_price.using(run_after=timezone.now() + timedelta(days=days))


def test_the_waiting_job_takes_the_newest_arguments_with_all_that_belongs_to_them(settings, db):
    settings.DEADLETTER = {"MIDDLEWARE": [f"{__name__}.Counts"]}
    first = set_price.enqueue(1, 100, password="the old one")
    settings.DEADLETTER |= {"OVERRIDES": {set_price.module_path: {"version": 2}}}

    again = set_price.enqueue(1, 250, password="the new one")

    job = Job.objects.get()
    assert (again.id, again.args, job.version) == (first.id, [1, 250], 2)
    assert (job.metadata, job.tags.get().name) == (f'{{"call":{Counts.calls}}}', "cents:250")
    assert run_jobs()[0].return_value == [250, "the new one"]


def test_a_request_with_no_secrets_and_no_tags_leaves_none_of_the_old_ones(db):
    set_price.enqueue(1, 100, password="the old one")
    set_price.enqueue(1, 0)
    assert (Job.objects.get().secrets, Tag.objects.count()) == ("", 0)
    assert run_jobs()[0].return_value == [0, ""]


def test_it_keeps_the_earliest_time_and_the_highest_priority(db):
    in_days(7).enqueue(1, 100)
    (soonest := in_days(2)).using(priority=5).enqueue(1, 200)
    in_days(3).enqueue(1, 300)
    job = Job.objects.get()
    assert (job.state, job.priority, job.run_at, prices()) == (
        "scheduled",
        5,
        job.scheduled_at,
        [300],
    )
    assert abs(job.run_at - soonest.run_after) < timedelta(seconds=1)


def test_an_urgent_request_queues_a_job_that_was_due_in_a_week_and_nothing_puts_it_off(db):
    in_days(7).enqueue(1, 100)
    set_price.enqueue(1, 250)
    assert Job.objects.get().state == "queued"
    in_days(7).enqueue(1, 300)
    assert inline.run(*inline.claim()).result == '[300,""]'


def test_in_one_call_the_last_request_wins_and_is_the_one_announced(db):
    set_price.enqueue(1, 1)
    heard = []

    def hear(task_result, **kwargs):
        heard.append(task_result.kwargs["cents"])

    signals.task_enqueued.connect(hear)
    calls = [(2, 10), (1, 20), (2, 30), (3, 40), (1, 50)]
    ids = enqueue_many(set_price, [{"product": p, "cents": cents} for p, cents in calls])
    signals.task_enqueued.disconnect(hear)

    assert (prices(), heard, ids[0], ids[1]) == ([50, 30, 40], [30, 40], ids[2], ids[4])
    assert sorted(Tag.objects.values_list("name", flat=True)) == [
        "cents:30",
        "cents:40",
        "cents:50",
    ]


@pytest.mark.parametrize("in_one_call", [False, True])
@pytest.mark.parametrize("option", ["idempotency_key", "ordering_key", "concurrency_key"])
def test_another_key_makes_a_second_job_and_only_the_newest_takes_more(given, option, in_one_call):
    given(**{option: lambda shop, **others: shop or None})
    shops = ["a", "a", "b", "b", "a", "", ""]
    calls = [{"product": 1, "cents": n, "shop": shop} for n, shop in enumerate(shops, 1)]
    if in_one_call:
        ids = enqueue_many(set_price, calls)
    else:
        ids = [set_price.enqueue(**call).id for call in calls]
    assert (prices(), [ids.index(each) for each in ids]) == ([2, 4, 5, 7], [0, 0, 2, 2, 4, 5, 5])


def test_a_second_job_keeps_its_place_among_ordered_ones(given):
    given(ordering_key="{shop}")
    set_price.enqueue(1, 1, "a")
    enqueue_many(set_price, [{"product": n, "cents": n + 1, "shop": "b"} for n in (1, 2)])
    assert prices() == [1, 2, 3]


def test_a_claimed_job_never_changes(db):
    set_price.enqueue(1, 100)
    Picker().claim("a worker", (), 1, range(1))
    set_price.enqueue(1, 250)
    assert prices() == [100, 250]


def test_a_blocked_job_takes_the_newest_request_and_follows_it_out_of_a_paused_queue(given):
    set_price.enqueue(1, 100)
    with db.transaction():
        pauses.pause(Key.Kind.QUEUE_PAUSE, ["default"], None, "")
    assert inline.claim() == []

    set_price.enqueue(1, 200)
    assert (Job.objects.get().state, prices()) == ("blocked", [200])

    set_price.using(queue_name="mail").enqueue(1, 300)
    assert [(claim.queue, inline.run(claim).result) for claim in inline.claim()] == [
        ("mail", '[300,""]')
    ]


def test_racing_callers_lose_no_request_and_never_mix_two(transactional_db, given):
    given(ordering_key="{shop}")
    together, shops = threading.Barrier(4), {}

    def enqueue(caller):
        for product in range(10):
            together.wait(30)
            shop = "ab"[caller % 2]
            shops[product, caller] = set_price.enqueue(product, caller + 1, shop, f"pw-{caller}").id
        connection.close()

    threads = [threading.Thread(target=enqueue, args=[n]) for n in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]

    assert (len(shops), Job.objects.exclude(unique_digest=None).count()) == (40, 10)
    for (product, caller), job_id in shops.items():
        job = Job.objects.get(pk=job_id)
        stored, cents, shop, password = Arguments.load(job.payload, job.secrets).args
        assert (stored, shop, job.ordering_key) == (product, "ab"[caller % 2], shop)
        assert (password, job.tags.get().name) == (f"pw-{cents - 1}", f"cents:{cents}")
