"""The examples in the docs run, and do what their pages say."""

import inspect
import os
import re
import shlex
from unittest import mock

import pytest
from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from shop.models import Order

from django_deadletter import console
from django_deadletter.execution.dry_run import dry_run
from django_deadletter.models import DeadLetter, Job
from django_deadletter.payloads.redaction import Redactor
from django_deadletter.testing import assert_replay_safe, run_jobs
from tests.support import docs
from tests.support.letters import dead, person, states

pytestmark = pytest.mark.usefixtures("provider")


def load(page):
    """Run a page's examples, delete the jobs that they enqueue, and return them as a module."""
    module = docs.run(page)
    Job.objects.all().delete()
    return module


@pytest.fixture
def how_to(db):
    return load("docs/how-to/never-twice.md")


@pytest.fixture
def order(db):
    return Order.objects.create(email="customer@example.com")


@pytest.mark.parametrize("page", docs.PAGES)
def test_every_python_block_runs_or_is_marked_as_a_fragment(page):
    docs.run(page)
    assert len(list(docs.blocks(page))) == (docs.ROOT / page).read_text().count("```py")


def anchors(path):
    prose = re.sub(r"(?ms)^```.*?^```", "", path.read_text())
    titles = re.findall(r"(?m)^#+ (.*)", prose)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_every_link_leads_somewhere_and_the_index_lists_every_page():
    broken = []
    for page in (docs.ROOT / name for name in docs.PAGES):
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, name, anchor))
    assert broken == []
    rows = re.findall(r"(?m)^\| \[.*?\]\((.*?)\)", (docs.ROOT / "docs/README.md").read_text())
    listed = {os.path.normpath(f"docs/{row}") for row in rows}
    assert {*listed, "README.md", "docs/README.md"} >= set(docs.PAGES)


def test_every_path_in_the_contributors_guide_exists():
    page = (docs.ROOT / "CONTRIBUTING.md").read_text()
    paths = re.findall(r"`([\w/.]+(?:/|\.py|\.md|\.html|\.txt))`", page)
    roots = docs.ROOT, docs.ROOT / "django_deadletter"
    assert paths and [p for p in paths if not any((root / p).exists() for root in roots)] == []


def test_the_runbook_has_every_kind_of_alert():
    def kinds(page, title):
        section = (docs.ROOT / page).read_text().split(f"## {title}\n")[1].split("\n## ")[0]
        return set(re.findall(r"(?m)^\| `(\w+)`", section)) - {"kind"}

    raised = kinds("docs/operate/alerts.md", "What raises one")
    assert kinds("docs/operate/runbook.md", "Our alerts") == raised


def test_the_quickstart_ends_with_a_resolved_dead_letter(deadletter):
    result = load("docs/start/quickstart.md").greet.enqueue("newcomer")
    run_jobs()
    User.objects.create_superuser("newcomer")
    page = (docs.ROOT / "docs/start/quickstart.md").read_text()
    for line in re.findall(r"manage.py deadletter (.*)", page):
        words = [DeadLetter.objects.get().pk if word == "1" else word for word in shlex.split(line)]
        assert deadletter(*words)[0] == 0
    run_jobs()
    result.refresh()
    assert (result.return_value, states(DeadLetter)) == ("Hello, newcomer", ["resolved"])


def test_a_broken_example_fails_at_its_line_of_the_page(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python fragment\nunknown\n```\n\n```python\n1 / 0\n```\n")
    with pytest.raises(ZeroDivisionError) as caught:
        docs.run(str(page))
    assert (caught.traceback[-1].path, caught.traceback[-1].lineno + 1) == (page, 6)


@pytest.mark.parametrize(
    "name", [name for name in vars(docs.run("docs/how-to/testing.md")) if name.startswith("test_")]
)
def test_the_tests_on_the_testing_page_pass(request, name):
    test = getattr(docs.run("docs/how-to/testing.md"), name)
    test(*map(request.getfixturevalue, inspect.signature(test).parameters))


def test_an_idempotency_key_skips_the_second_job(how_to, order, provider):
    for _ in range(2):
        how_to.store_invoice.enqueue(order.pk)
    run_jobs()
    assert states(Job) == ["succeeded", "skipped"]
    assert provider.service.counts()["done"] == {"invoices": 1}


def test_a_clash_with_a_unique_constraint_counts_as_done(how_to):
    for _ in range(2):
        how_to.open_account.enqueue("customer")
    run_jobs()
    assert (states(Job), User.objects.count()) == (["succeeded"] * 2, 1)


def test_an_outbox_commits_its_row_and_its_job_once(how_to, mailoutbox):
    assert_replay_safe(how_to.renew_subscription, "customer@example.com")
    how_to.renew_subscription.enqueue("customer@example.com")
    run_jobs()
    assert (Order.objects.count(), len(mailoutbox)) == (1, 1)


def test_a_provider_with_keys_is_asked_again_and_charges_once(how_to, order, provider):
    charge, lost = how_to.gateway.charge, [TimeoutError()]

    def loses_its_first_answer(*args, **kwargs):
        answer = charge(*args, **kwargs)
        if lost:
            raise lost.pop()
        return answer

    how_to.charge_order.enqueue(order.pk, "tok_visa")
    with mock.patch.object(how_to.gateway, "charge", loses_its_first_answer):
        run_jobs()
    counts = provider.service.counts()
    assert (counts["requests"], counts["done"]) == ({"charges": 2}, {"charges": 1})
    assert Order.objects.get().charge_id == "charges_1"


def test_a_provider_without_keys_is_retried_after_a_refusal_but_not_in_doubt(how_to, order):
    how_to.announce_order.enqueue(order.pk)
    answers = [ConnectionRefusedError(), TimeoutError(), 1]
    with mock.patch.object(how_to, "send_mail", side_effect=answers) as send:
        run_jobs()
    assert (send.call_count, DeadLetter.objects.get().category) == (2, "effect_in_doubt")


def test_the_arguments_page_refuses_upgrades_and_prechecks(order):
    page = load("docs/how-to/arguments.md")
    with pytest.raises(ValidationError):
        page.invite.enqueue("customer@example.com", copy_to="alex@@example.com")

    page.refund.enqueue(0, 0)
    old = '{"args":[],"kwargs":{"order_id":1,"euros":19.99}}'
    Job.objects.update(task="billing.tasks.pay_back", version=1, payload=old)
    assert run_jobs()[0].return_value == 1999

    unpaid = Job.objects.get(pk=page.ship.enqueue(order.pk).id)
    assert dry_run(unpaid).reason == "precheck_failed"


def test_the_python_page_replays_an_outage(script):
    dead()
    script.append("ok")
    docs.run("docs/reference/python.md").replay_the_outage(person())
    run_jobs()
    assert states(DeadLetter) == ["resolved"]


def test_the_secrets_page_masks_what_it_says(settings):
    page = load("docs/how-to/secrets.md")
    page.unlock.enqueue(7, "open sesame")
    run_jobs()
    assert DeadLetter.objects.get().last_error.message == "Vault 7 refused [redacted]"

    settings.DEADLETTER = page.DEADLETTER
    shown = Redactor().value({"customerTaxNumber": 1, "note": "ACME-12345678, voucher X1"})
    assert shown == {"customerTaxNumber": "[redacted]", "note": "[redacted], voucher [redacted]"}


def test_the_waits_page_ships_a_paid_order_once_and_refunds_an_unpaid_one(order, mailoutbox):
    page = load("docs/how-to/waits.md")
    page.fulfil.enqueue(order.pk, "tok_visa")
    run_jobs()
    assert (states(Job), len(mailoutbox)) == (["waiting"], 0)
    page.on_webhook("charges_1")
    run_jobs()
    assert (states(Job), Order.objects.get().status, len(mailoutbox)) == (["succeeded"], "paid", 1)

    page.fulfil.enqueue(Order.objects.create().pk, "tok_visa")
    run_jobs(advance=4 * 24 * 3600)
    console.undo([DeadLetter.objects.get().pk], user=person(), reason="never paid")
    assert [result.status for result in run_jobs()] == ["SUCCESSFUL"]


def test_the_waits_page_bills_everyone_and_sends_one_summary(order, mailoutbox):
    page = load("docs/how-to/waits.md")
    Order.objects.create(email="other@example.com")
    assert_replay_safe(page.bill_everyone)
    mailoutbox.clear()
    page.bill_everyone.enqueue()
    run_jobs()
    assert [mail.body for mail in mailoutbox] == ["", "", "2 bills for 3800 cents. 0 failed."]
