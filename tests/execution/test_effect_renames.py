"""A deploy that renames an effect stops its jobs, and no other change of code does."""

import importlib
import re
import sys
import textwrap

import pytest

from django_deadletter import console, effect, errors
from django_deadletter.core import conf
from django_deadletter.models import AuditEvent, DeadLetter, Effect
from django_deadletter.services.settle import renames
from django_deadletter.testing import run_jobs
from tests.support.effects import ended, replayed, verdict
from tests.support.letters import hidden_in, url

pytestmark = pytest.mark.usefixtures("policy", "db")

HEAD = """
import asyncio, enum
from concurrent.futures import ThreadPoolExecutor
import django_deadletter
from django_deadletter import aeffect, effect, task
from tests.execution.test_effect_renames import charge, is_first, maybe_fail

@task
def neighbour():
    effect("charge", charge)
"""
charges, failing = [], []


def charge(key):
    charges.append(key)
    return {"id": "ch_1"}


def take():
    effect("charge", charge)


def is_first():
    return bool(failing)


def maybe_fail(**details):
    if failing:
        raise errors.Transient(retry_after=10**6, **details)


@pytest.fixture
def deploy(tmp_path, monkeypatch):
    """Replace the module `deployed`, whose task `pay` has this body. The first deploy's fails."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    charges.clear()

    def replace(code, parameter="order"):
        failing[:] = [] if sys.modules.pop("deployed", None) else [True]
        body, _, rest = code.partition("\n---\n")
        body = textwrap.indent(f"{body}\nmaybe_fail()", "    ")
        start = "async def" if "await " in body else "def"
        (tmp_path / "deployed.py").write_text(
            f"{HEAD}\n{rest}\n@task\n{start} pay({parameter}):\n{body}"
        )
        importlib.invalidate_caches()
        conf.forget()
        return importlib.import_module("deployed").pay

    yield replace
    sys.modules.pop("deployed", None)
    conf.forget()


METHOD = "Order().pay()\n---\nclass Order:\n    def pay(self):\n        effect('NAME', charge)"
RENAMES = {
    "plain": "effect('NAME', charge)",
    "the old word is still used": "found = {'charge': effect('NAME', charge)}",
    "through the package": "django_deadletter.effect('NAME', charge)",
    "by keyword": "effect(fn=charge, name='NAME')",
    "f-string": "effect(f'NAME:{order}', charge)",
    "f-string's end": "effect(f'order:{order:d}:NAME', charge)",
    "f-string from a value": """effect(f'{str(order).strip("x")}:NAME', charge)""",
    "format": "effect('NAME:{}'.format(order), charge)",
    "constant": "effect(WHAT, charge)\n---\nWHAT = 'NAME'",
    "enum": "effect(What.IT.value, charge)\n---\nclass What(enum.Enum):\n    IT = 'NAME'",
    "wrapper": "once('NAME')\n---\ndef once(name):\n    effect(name, charge)",
    "wrapper beside a key": "x = {'charge': once('NAME')}\n---\n"
    "def once(n):\n    effect(n, charge)",
    "beside another's alias": "x = {'charge': effect('NAME', charge)}\n"
    "if not order:\n    effect('email', charge, aliases=['mail'])",
    "through a variable": "name = f'{order}:NAME'\neffect(name, charge)",
    "a sum": "effect('order:' + str(order) + ':NAME', charge)",
    "method": METHOD,
    "async": "await aeffect('NAME', charge)",
    "gathered": "await asyncio.gather(aeffect('NAME', charge))",
    "thread": "with ThreadPoolExecutor() as pool:\n    pool.submit(effect, 'NAME', charge)",
}


@pytest.mark.parametrize("code", RENAMES.values(), ids=RENAMES)
def test_a_renamed_effect_stops_the_job_before_it_starts(deploy, lead, code):
    job = ended(deploy(code.replace("NAME", "charge")).enqueue(7))
    deploy(code.replace("NAME", "charge-card"))
    assert "gone from the code" in console.dry_run([job.dead_letter.pk], user=lead).popitem()[1]
    job = replayed(job, lead)
    assert (job.dead_letter.category, len(charges)) == ("effect_changed", 1)
    assert verdict(job, lead) == "effect_changed"


GUARDED = "if is_first():\n    effect('charge', charge)\nmaybe_fail()\neffect('receipt', charge)"
HELPER = "\n---\ndef take():\n    effect('charge', charge)"
INSTANCE = GUARDED.replace("effect('charge', charge)", "billing.take()") + (
    "\n---\nclass CLASS:\n    def take(self):\n        effect('charge', charge)\nbilling = CLASS()"
)
HARMLESS = {
    "a guard": (GUARDED, GUARDED),
    "a new effect before it": ("effect('a', charge)", "effect('b', charge)\neffect('a', charge)"),
    "a changing list": ("for n in [1] if is_first() else [2]:\n    effect(f'to:{n}', charge)",) * 2,
    "names from data": ("effect(str(order + is_first()), charge)",) * 2,
    "moved to a helper": (GUARDED, GUARDED.replace("effect('charge', charge)", "take()") + HELPER),
    "moved to a constant": (
        GUARDED,
        GUARDED.replace("'charge'", "WHAT") + "\n---\nWHAT = 'charge'",
    ),
    "an instance's class renamed": (INSTANCE.replace("CLASS", "A"), INSTANCE.replace("CLASS", "B")),
    "moved to a module that is imported inside": (
        GUARDED,
        GUARDED.replace("effect('charge', charge)", f"from {__name__} import take; take()"),
    ),
    "an alias with a variable part": (
        "effect(f'to:{order}', charge)",
        "effect('first', charge)\neffect(f'mail:{order}', charge, aliases=[f'to:{order}'])",
    ),
    "another way to format": (
        "effect('to:{}'.format(1), charge)",
        "effect(f'to:{order}', charge)",
    ),
    "found only at run time": (
        GUARDED.replace("effect('charge', charge)", "globals()['take']()") + HELPER,
    )
    * 2,
    "an alias, after a new effect": (
        "effect('charge', charge)",
        "effect('first', charge)\neffect('charge-card', charge, aliases=['charge'])",
    ),
}


@pytest.mark.parametrize(("before", "after"), HARMLESS.values(), ids=HARMLESS)
def test_other_code_is_never_stopped(deploy, lead, before, after):
    job = ended(deploy(before).enqueue(7))
    deploy(after)
    assert console.dry_run([job.dead_letter.pk], user=lead) == {}
    assert (replayed(job, lead).state, len(charges)) == ("succeeded", 2)


def test_an_effect_that_is_only_removed_stops_nothing(deploy, lead):
    job = ended(deploy("effect('a', charge)\neffect('b', charge)").enqueue(7))
    deploy("effect('b', charge)")
    assert console.dry_run([job.dead_letter.pk], user=lead) == {}
    assert (replayed(job, lead).state, len(charges)) == ("succeeded", 2)


def test_an_effect_whose_naming_is_not_known_stops_nothing(deploy, lead):
    job = ended(deploy("effect('charge', charge)").enqueue(7))
    Effect.objects.update(named_by="")
    deploy("effect('receipt', charge)")
    assert replayed(job, lead).state == "succeeded"


@pytest.mark.parametrize(
    ("hint", "value"), [("datetime.datetime", "2027-01-01T12:00:00+00:00"), ("Way", "sms")]
)
def test_a_name_from_an_argument_survives_its_conversion(deploy, lead, hint, value):
    code = "effect(f'book:{order}', charge)\n---\nimport datetime\n"
    code += "Way = enum.Enum('Way', {'A': 'sms'})"
    job = ended(deploy(code).enqueue(value))
    Effect.objects.update(named_by="")
    deploy(code, f"order: {hint}")
    assert (replayed(job, lead).state, len(charges)) == ("succeeded", 1)


def test_a_rollback_is_a_rename_too(deploy, lead, deadletter):
    job = ended(deploy("effect('charge', lambda key: maybe_fail(performed=False))").enqueue(7))
    deploy("effect('charge-card', charge)\n1 / 0")
    replayed(job, lead)
    deploy("effect('charge', charge)")
    assert replayed(job, lead, force=True).dead_letter.category == "effect_changed"
    answer = ["--effect", "charge", "--same-as", "charge-card", "--as", "lead", "--reason", "x"]
    assert deadletter("renamed", "--all", "--yes", *answer)[0] == 0
    assert (replayed(job, lead).state, len(charges)) == ("succeeded", 1)


def test_a_refused_effect_goes_on_when_one_before_it_is_removed(deploy, lead):
    refusal = "effect('b', lambda key: maybe_fail(performed=False))"
    job = ended(deploy(f"effect('a', charge)\n{refusal}").enqueue(7))
    deploy(refusal)
    assert replayed(job, lead).state == "succeeded"


@pytest.fixture
def stopped(deploy, lead):
    """Two jobs that charged, and then met a deploy that renamed the effect."""
    pay = deploy("effect('charge', charge)")
    jobs = [ended(pay.enqueue(order)) for order in (1, 2)]
    deploy("try:\n    assert effect('charge-card', charge)['id']\nexcept Exception:\n    pass")
    return [replayed(job, lead) for job in jobs]


def test_an_alias_lets_the_job_go_on(stopped, deploy, lead):
    deploy("effect('charge-card', charge, aliases=['charge'])")
    assert verdict(stopped[0], lead) == "ready"
    assert (replayed(stopped[0], lead).state, len(charges)) == ("succeeded", 2)


@pytest.mark.parametrize(("answer", "charged"), [("0", 2), ("new", 4)])
def test_a_person_says_which_it_is_for_all_that_stopped(stopped, lead, client, answer, charged):
    letter = stopped[0].dead_letter.pk
    assert url("deadletter_renamed", letter) in client.get(url("deadletter_change", letter)).text
    page = client.get(address := url("deadletter_renamed", letter))
    scopes = re.findall(r'name="selection" value="([^"]*)"', page.text)
    posted = {**hidden_in(page), "selection": scopes[1], "answer": answer, "reason": "I asked"}
    for _double_click in range(2):
        assert client.post(address, posted).status_code == 302
    assert AuditEvent.objects.get(action="settle").count == 2
    assert [replayed(job, lead).state for job in stopped] == ["succeeded"] * 2
    assert len(charges) == charged


def test_the_command_answers_too(stopped, lead, deadletter):
    assert "2 dead letters stopped at charge-card" in deadletter("renamed", "--all")[1]
    answer = ["renamed", "--all", "--yes", "--reason", "I asked", "--effect", "charge-card"]
    assert deadletter(*answer, "--same-as", "charge", "--as", "operator")[0] == 1
    assert deadletter(*answer, "--same-as", "typo", "--as", "lead")[0] == 1
    assert deadletter(*answer, "--same-as", "charge", "--as", "lead")[0] == 0
    assert (replayed(stopped[0], lead).state, len(charges)) == ("succeeded", 2)


@pytest.mark.parametrize("call", ["step", "gather"])
@pytest.mark.parametrize(("aliases", "state"), [([], "dead"), (["charge"], "succeeded")])
def test_a_renamed_step_or_gather_stops_its_job_unless_it_has_an_alias(
    deploy, lead, call, aliases, state
):
    code = f"django_deadletter.{call}(%s, lambda: charge(''), aliases=%s)"
    job = ended(deploy(code % ("'charge'", [])).enqueue(7))
    deploy(code % ("'bill'", aliases))
    assert (replayed(job, lead).state, len(charges)) == (state, 1)


@pytest.mark.parametrize("kind", ["step", "gather"])
def test_a_renamed_step_or_gather_fails_the_dry_run_and_a_person_can_answer(deploy, lead, kind):
    code = f"django_deadletter.{kind}('NAME', lambda: charge(1))\ndjango_deadletter.sleep('NAP', 0)"
    deploy(code.replace("NAME", "old")).enqueue(1)
    run_jobs()
    letters, who = DeadLetter.objects.all(), {"user": lead, "reason": "x"}
    deploy(code.replace("NAME", "old").replace("NAP", "rest"))
    assert console.dry_run(letters, user=lead) == {}

    deploy(code.replace("NAME", "new"))
    assert "'old' is gone" in console.dry_run(letters, user=lead)[letters.get().pk]
    console.replay(console.preview(letters, user=lead), **who)
    run_jobs()
    (question,) = renames.preview(letters)
    renames.answer(question.plan.selection, "new", same_as="old", **who)
    console.replay(console.preview(letters, user=lead), **who)
    run_jobs()
    assert (letters.get().state, charges) == ("resolved", [1])
