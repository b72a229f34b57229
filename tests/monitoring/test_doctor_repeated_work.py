"""The doctor names the ways in which work can be done twice, and leaves right code alone."""

from datetime import timedelta
from importlib import import_module

import pytest
from django.db.models import F

from django_deadletter.models import Job, Key
from django_deadletter.monitoring import doctor
from tests.monitoring.test_doctor import (
    code,  # noqa: F401
    findings,
    healthy,  # noqa: F401
    only,
)
from tests.support import inline

# ruff: noqa: F811

pytestmark = pytest.mark.django_db


def pay(options="idempotency_key='order:{order}'", name="pay", body="effect('charge', str)"):
    return f"@task({options})\ndef {name}(order, shop=1, card=''): {body}\n"


def run(*arguments, name="pay", **keywords):
    getattr(import_module("clinic"), name).enqueue(*arguments, **keywords)
    inline.drain()


@pytest.mark.parametrize(
    "options",
    [
        "idempotency_key='payment:{order}'",
        "idempotency_key='order:{shop}'",
        "idempotency_key='order:{order:05}'",
        "idempotency_key='order:{order}:{shop}'",
        "idempotency_key=lambda order, **_: str(order)",
        "",
    ],
)
def test_a_key_that_has_changed_is_found_from_a_stored_job(code, options):
    code(pay(body="..."))
    run(7)
    code(pay(options, body="..."))
    assert only("key_changed").startswith("clinic.pay: Its idempotency_key no longer gives")


def test_a_key_that_has_changed_is_found_after_its_jobs_are_pruned(code, deadletter):
    code(pay())
    run(7)
    Job.objects.all().delete()
    assert findings() == []
    code(pay("idempotency_key='payment:{order}'"))
    assert "'order:7'" in only("key_changed")
    assert deadletter("doctor")[0] == 0


def test_a_changed_key_is_found_behind_a_busier_task_and_without_its_erased_secret(code):
    busy = pay(name="busy", body="...")
    code(pay("idempotency_key='order:{order}', secret_args=['card']", body="...") + busy)
    run(7, card="hunter2hunter2")
    for order in range(3):
        run(order, name="busy")
    code(pay("idempotency_key='order:{shop}', secret_args=['card']", body="...") + busy)
    assert only("key_changed", sample=2).startswith("clinic.pay:")


LONG_SECRET = "c0ffee" * 6


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (pay(), pay("idempotency_key=lambda order, **_: f'order:{order}'")),
        (
            pay(),
            "@task(idempotency_key='order:{number}', version=2,\n"
            "      upgrade=lambda old, _: {'number': old['order']})\ndef pay(number): ...",
        ),
        (pay(), "@task(idempotency_key='order:{number}')\ndef pay(number): ..."),
        (pay("idempotency_key='{order}:{card}', secret_args=['card']"), None),
        (pay("idempotency_key=lambda card, **_: card[::-1], secret_args=['card']"), None),
        ("import time\n" + pay("idempotency_key=lambda **_: time.time_ns()"), None),
        (pay("idempotency_key='a\\tb:{order}:{shop:0300}:end'"), None),
    ],
)
def test_a_key_that_is_the_same_or_cannot_be_compared_is_left_alone(code, before, after):
    code(before)
    run(7, card=LONG_SECRET)
    assert Job.objects.get().state == "succeeded"
    code(after or before)
    assert findings() == []


@pytest.mark.parametrize(
    ("old", "body"),
    [("with_key", "..."), ("with_effect", "effect('charge', str); raise errors.Skip('late')")],
)
def test_a_keyed_task_that_is_renamed_is_found_until_it_has_an_alias(code, old, body):
    code(pay(name=old, body=body))
    run(7, name=old)
    code(pay())
    assert f"Add 'clinic.{old}' to the aliases" in only("keys_without_task")
    run(8)
    only("keys_without_task")
    code(pay(f"idempotency_key='order:{{order}}', aliases=['clinic.{old}']"))
    assert findings() == []


def test_a_keyed_task_that_is_removed_is_left_alone(code):
    ship = pay(name="ship", body="...")
    code(pay() + ship)
    run(7, name="ship")
    Key.objects.update(used_at=F("used_at") - timedelta(days=30))
    run(7)
    code(ship)
    context = doctor.Context()
    context.tasks = {"clinic.ship": import_module("clinic").ship}
    assert doctor.examine(context) == []


@pytest.mark.parametrize(
    "source",
    [
        "@task\ndef work(): [effect(n, print) for n in 'ab']",
        "@task(side_effects=['x'])\nasync def work(): await aeffect('x', print)",
        "import django_deadletter as d\n@task\ndef work(): d.effect('x', print)",
        "@task\ndef work():\n from django_deadletter import effect as once\n once('x', print)",
        "class Fax:\n def send(self): self.dial()\n def dial(self): effect('x', print)\n"
        "@task\ndef work():\n fax = Fax()\n fax.send()",
    ],
)
def test_a_task_with_effects_and_no_key_is_found(code, source):
    code(source)
    assert only("effects_without_key").startswith("clinic.work:")


CHILDREN = (
    "from functools import partial\nfrom django.db.transaction import on_commit\n"
    "@task\ndef child(): ...\n"
    "@task(idempotency_key='k')\ndef keyed(): ...\n"
    "@task(unique_key='k')\ndef unique(): ...\n"
    "@task(side_effects=[])\ndef harmless(): ...\n"
    "def service(key=None): child.enqueue()\n"
)


@pytest.mark.parametrize(
    "work",
    [
        "def work(): child.enqueue(); keyed.enqueue()",
        "async def work(): await child.using(priority=1).aenqueue()",
        "def work(): enqueue_many(child, [{}])",
        "def work(): service()",
        "def work(): on_commit(partial(child.enqueue))",
        "def work(): on_commit(lambda: child.enqueue())",
        "def work():\n def later(): child.enqueue()\n on_commit(later)",
        "def work():\n from clinic import child as other\n low = other.using()\n low.enqueue()",
        "def work(): effect('x', service); service()",
    ],
)
def test_a_task_whose_retry_enqueues_again_is_found(code, work):
    code(f"{CHILDREN}@task(idempotency_key='k')\n{work}")
    assert only("enqueues_again").startswith("clinic.work: It enqueues clinic.child and")


@pytest.mark.parametrize(
    ("options", "work"),
    [
        ("atomic=True", "def work(): child.enqueue()"),
        ("max_attempts=1", "def work(): child.enqueue()"),
        ("", "def work(): keyed.enqueue(); unique.enqueue(); enqueue_many(harmless, [{}])"),
        ("", "def work(child): child.enqueue()"),
        ("", "def work(): child.get_result('1'); child.call()"),
        ("", "def work(drug): return drug.effect(), {'effect': 1}"),
        ("", "def work(effect): effect('x')"),
        ("schedule='0 3 * * *'", "def work(): effect('x', print)"),
        ("idempotency_key=lambda **arguments: None", "def work(): effect('x', print)"),
        ("idempotency_key='k'", "def work(): effect('x', lambda key: child.enqueue().id)"),
        ("idempotency_key='k'", "def work(): effect('x', service)"),
        ("idempotency_key='k'", "def work():\n def go(key): service()\n effect('x', fn=go)"),
        ("idempotency_key='k'", "def work():\n go = lambda key: service()\n effect('x', go)"),
    ],
)
def test_right_code_is_left_alone(code, options, work):
    code(f"{CHILDREN}@task({options})\n{work}")
    assert findings() == []


WAITS = """
import requests
from django.core.mail import send_mail
from tests.testapp.models import Entry

@task
def ship(): ...

@task(side_effects=[])
def warm(): ...

def rest():
    sleep("rest", 5)

def tell():
    send_mail()

@task(max_attempts=1, idempotency_key="order:{n}")
def pay(n):
    """


@pytest.mark.parametrize(
    ("body", "work"),
    [
        ("ship.enqueue(); wait_for('paid', timeout=5)", "enqueues clinic.ship"),
        ("tell(); rest()", "calls send_mail()"),
        ("Entry.objects.create(); gather('all', ship.enqueue)", "calls Entry.objects.create()"),
        ("for _ in n: rest(); requests.post(n)", "calls requests.post()"),
        ("if n: tell()\n    if n > 1: rest(); return", "calls send_mail()"),
    ],
)
def test_work_that_is_done_again_after_a_wait_is_named(code, body, work):
    code(WAITS + body)
    assert only("work_before_wait").startswith(f"clinic.pay: It {work} before a wait")


@pytest.mark.parametrize(
    "body",
    [
        "step('ship', ship.enqueue); effect('tell', lambda key: tell()); rest()",
        "rest(); ship.enqueue(); tell()",
        "warm.enqueue(); requests.get(n); Entry.objects.count(); rest()",
        "if n: tell(); return\n    rest()",
        "if n: tell()\n    else: rest()",
        "try: rest()\n    except OSError: tell(); raise\n    sleep('more', 5)",
    ],
)
def test_work_that_no_wait_repeats_is_left_alone(code, body):
    code(WAITS + body)
    assert findings() == []


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("step('ship', lambda: ship.enqueue().id)", []),
        ("gather('all', lambda: None)", []),
        ("sleep('rest', 0)", ["side_effects_unguarded"]),
    ],
)
def test_a_step_guards_work_and_a_sleep_does_not_and_neither_is_an_effect(code, body, expected):
    code("@task\ndef ship(): ...\n" + pay("side_effects=['writes']", body=body))
    run(7)
    assert [finding.code for finding in findings()] == expected
