"""A job knows the job or the request that enqueued it."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from asgiref.sync import sync_to_async
from django.core.asgi import get_asgi_application
from django.db import connections
from django.db.models import F
from django.http import HttpResponse
from django.urls import path, re_path

from django_deadletter import enqueue_many
from django_deadletter.models import DeadLetter, Job, Tag
from django_deadletter.monitoring.inspection import lineage
from django_deadletter.services import erasure
from tests import urls
from tests.support import inline
from tests.support.letters import person, url
from tests.testapp import tasks

pytestmark = [pytest.mark.urls(__name__), pytest.mark.usefixtures("script")]
arrived = []


def view(request, **parts):
    return HttpResponse(tasks.echo.enqueue().id)


async def async_view(request):
    await arrived[0].wait()
    result = await tasks.echo.aenqueue()
    await sync_to_async(connections.close_all)()
    return HttpResponse(result.id)


urlpatterns = [
    *urls.urlpatterns,
    path("reset/<token>/", view),
    path("hook/123456:zqAAHdqTcvCH1vGWJx/", view),
    path("v2/oauth2-callback-for-partners/", view),
    re_path(r"^api/(?P<pk>[^/.]+)/pay\.json/?$", view),
    path("async/", async_view),
]


def enqueuer(job_id):
    return Job.objects.values_list("parent", "request", "request_id").get(pk=job_id)


@pytest.mark.parametrize(
    ("address", "stored"),
    [
        ("/reset/zq/?next=zq", "POST /reset/<token>/"),
        ("/hook/123456:zqAAHdqTcvCH1vGWJx/", "POST /hook/[redacted]/"),
        ("/v2/oauth2-callback-for-partners/", "POST /v2/oauth2-callback-for-partners/"),
        ("/api/zq/pay.json", "POST /api/<pk>/pay.json/"),
    ],
)
def test_a_request_is_stored_as_its_method_and_url_pattern(client, address, stored):
    assert enqueuer(client.post(address).text) == (None, stored, None)
    assert enqueuer(tasks.echo.enqueue().id) == (None, None, None)


@pytest.mark.parametrize(
    ("headers", "stored"),
    [
        ({"X-Request-ID": " r-1 ", "X-Correlation-ID": "c-1"}, "r-1"),
        ({"X-Request-ID": "<b>\0", "Correlation-ID": "c-1"}, "c-1"),
        ({"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}, "ab" * 16),
        ({"X-Request-ID": "sk_live_zqzqzqzq"}, None),
        ({"X-Request-ID": "x" * 129}, None),
    ],
)
def test_a_request_id_comes_from_the_usual_headers(client, headers, stored):
    assert enqueuer(client.get("/reset/1/", headers=headers).text)[2] == stored


class OwnId:
    def capture(self, task):
        return {"request_id": "made-here"}


def test_a_path_that_cannot_be_resolved_again_does_not_stop_the_enqueue(client, monkeypatch):
    monkeypatch.setattr("django_deadletter.client.enqueuer.resolve", lambda path: Job.objects.get())
    assert enqueuer(client.get("/reset/1/").text) == (None, "GET", None)


def test_a_middleware_can_give_the_request_id(client, settings):
    settings.DEADLETTER = {"MIDDLEWARE": [f"{__name__}.OwnId"]}
    answer = client.get("/reset/1/", headers={"X-Request-ID": "r-1"})
    assert enqueuer(answer.text) == (None, "GET /reset/<token>/", "made-here")


def test_requests_that_overlap_under_asgi_are_told_apart(transactional_db):
    application = get_asgi_application()

    async def ask(name):
        scope = {"type": "http", "method": "GET", "path": "/site/async/", "root_path": "/site"}
        scope["headers"] = [(b"host", b"localhost"), (b"x-request-id", name.encode())]
        incoming, outgoing = asyncio.Queue(), []
        incoming.put_nowait({"type": "http.request"})
        await application(scope, incoming.get, sync_to_async(outgoing.append))
        return outgoing[-1]["body"].decode()

    async def ask_all():
        arrived[:] = [asyncio.Barrier(3)]
        return await asyncio.gather(*map(ask, "abc"))

    assert [enqueuer(pk) for pk in asyncio.run(ask_all())] == [
        (None, "GET /async/", name) for name in "abc"
    ]


def test_a_handler_is_the_parent_of_all_that_it_enqueues(script, transactional_db):
    def in_a_pool():
        tasks.echo.enqueue()
        connections.close_all()

    def fan_out():
        tasks.echo.enqueue()
        enqueue_many(tasks.echo, [{}, {}])
        with ThreadPoolExecutor(1) as pool:
            pool.submit(in_a_pool).result()

    script.append(fan_out)
    parent = int(tasks.scripted.enqueue().id)
    inline.run_once()
    assert list(Job.objects.order_by("pk").values_list("parent", flat=True)) == [
        None,
        *[parent] * 4,
    ]


def test_a_unique_job_has_the_newest_enqueuer_as_it_has_the_newest_arguments(client, policy):
    policy(unique_key="one")
    job_id = client.get("/reset/1/", headers={"X-Request-ID": "r-1"}).text
    client.post("/reset/1/", headers={"X-Request-ID": "r-2"})
    assert enqueuer(job_id) == (None, "POST /reset/<token>/", "r-2")
    tasks.echo.enqueue()
    assert enqueuer(job_id) == (None, None, None)


def test_erasing_a_job_erases_its_request(client):
    job_id = int(client.get("/reset/1/", headers={"X-Request-ID": "r-1"}).text)
    inline.run_once()
    erasure.erase(job_id, user=person(group="supervisors"), reason="asked")
    assert enqueuer(job_id) == (None, None, None)


def sees_mine(user, action):
    return {"tags": ["mine"]}


@pytest.fixture
def family(script):
    """A job that has enqueued 13, of which the last is dead."""
    script.append(lambda: enqueue_many(tasks.scripted, [{}] * 13))
    parent = int(tasks.scripted.enqueue().id)
    inline.run_once()
    script += [*[None] * 12, ValueError()]
    inline.run_once()
    return parent, list(range(parent + 1, parent + 14))


def linked(client, page):
    sections = re.findall(r'(?s)id="(?:enqueuer|children)".*?</section>', client.get(page).text)
    return list(map(int, re.findall(r"/job/(\d+)/change/", "".join(sections))))


def test_a_job_leads_to_its_parent_and_to_some_children_with_the_dead_first(
    family, client, lead, deadletter, monkeypatch
):
    parent, (*succeeded, dead) = family
    assert linked(client, url("job_change", parent)) == [dead, *succeeded[:9]]
    assert linked(client, url("deadletter_change", DeadLetter.objects.get().pk)) == [parent]
    listed = client.get(url("job_changelist"), {"parent": parent, "state__exact": "succeeded"})
    assert listed.context["cl"].result_count == 12

    shown = deadletter("jobs", "show", parent, "--json")[1]
    assert shown["children"][0] == {"id": dead, "task": tasks.scripted.module_path, "state": "dead"}
    assert shown["children_by_state"] == {"dead": 1, "succeeded": 12}
    assert "In all: 1 dead, 12 succeeded." in deadletter("jobs", "show", parent)[1]
    assert f"Job {parent} (succeeded)" in deadletter("jobs", "show", dead)[1]
    assert deadletter("jobs", "--parent", parent, "--state=all", "--json")[1]["matched"] == 13

    monkeypatch.setattr(lineage, "_COUNTED", 11)
    assert "There are more than 11." in client.get(url("job_change", parent)).text
    assert deadletter("jobs", "show", parent, "--json")[1]["children_by_state"] is None


def test_a_parent_that_was_pruned_is_named_and_not_linked(family, client, lead, deadletter):
    parent, (*_, dead) = family
    Job.objects.filter(pk=parent).update(finished_at=F("finished_at") - timedelta(days=8))
    deadletter("prune")
    page = url("job_change", dead)
    assert linked(client, page) == []
    for text in client.get(page).text, deadletter("jobs", "show", dead)[1]:
        assert f"Job {parent}, which is no longer kept" in text


def test_relatives_are_narrowed_by_access(family, client, lead, settings, deadletter):
    parent, (child, *_) = family
    settings.DEADLETTER = {"ACCESS": f"{__name__}.sees_mine"}
    Tag.objects.create(job_id=child, name="mine")
    assert linked(client, url("job_change", child)) == []
    assert "A job that you may not see" in client.get(url("job_change", child)).text
    assert deadletter("jobs", "show", child, "--as=lead", "--json")[1]["parent"] is None

    Tag.objects.create(job_id=parent, name="mine")
    assert linked(client, url("job_change", parent)) == [child]
    shown = deadletter("jobs", "show", parent, "--as=lead", "--json")[1]
    assert shown["children_by_state"] == {"succeeded": 1}
