"""Declared secrets are stored encrypted, erased in the end, and survive a change of key."""

import json
from io import StringIO

import pytest
from django.core.management import CommandError, call_command

from django_deadletter import current_job, effect, errors
from django_deadletter.models import Attempt, AuditEvent, DeadLetter, Effect, Job
from django_deadletter.services import dismissing, redacted
from django_deadletter.testing import run_jobs
from tests.support import inline, letters
from tests.testapp import tasks

CARD = "zebra-marmalade-4471"


def dump():
    return repr([list(model.objects.values()) for model in (Job, Attempt, DeadLetter, Effect)])


def rekey():
    call_command("deadletter", "rekey", "--json", stdout=(out := StringIO()))
    return json.loads(out.getvalue())


def test_a_secret_reaches_the_handler_and_is_stored_nowhere_in_clear(script):
    def echoes_everywhere(card):
        if not current_job().checkpoint:
            current_job().save_checkpoint({"next": card})
            effect("charge", lambda key: {"source": card})
            raise errors.Transient(f"refused {card}", reason=card) from ValueError(card)
        return [card, current_job().checkpoint, effect("charge", str)]

    script += [echoes_everywhere] * 2
    tasks.with_secret.enqueue(7, CARD, note=f"https://pay.example/?from={CARD}")
    inline.run_once()
    assert Job.objects.get().state == "scheduled"
    assert CARD not in dump()

    (result,) = run_jobs()

    assert result.return_value == [CARD, {"next": CARD}, {"source": CARD}]
    assert CARD not in dump() + repr(redacted.values_of(Job.objects.get(), 1000))


@pytest.mark.parametrize(
    ("handler", "kept"),
    [(lambda card: 1, False), (lambda card: tasks.play(), False), (lambda card: 1 / 0, True)],
    ids=["succeeded", "skipped", "dead"],
)
def test_secrets_are_erased_once_the_job_can_never_run_again(script, handler, kept):
    script += [handler, errors.Skip()]
    tasks.with_secret.enqueue(7, card=CARD)
    (result,) = run_jobs()
    assert bool(Job.objects.get().secrets) == kept
    assert result.kwargs == {"card": CARD if kept else "[redacted]"}


def test_an_effects_name_shows_no_secret_and_names_that_mask_alike_stay_apart(script):
    names = [CARD, "alex@example.com", "amy@example.com"]
    script.append(lambda card: [effect(f"mail {name}", len) for name in names])
    tasks.with_secret.enqueue(7, CARD)
    run_jobs()
    assert Effect.objects.filter(state="done").values("name").distinct().count() == 3
    assert not any(name in dump() for name in names)


def test_a_secret_that_is_pasted_into_a_reason_is_masked(script):
    script.append(lambda card: 1 / 0)
    tasks.with_secret.enqueue(7, CARD)
    run_jobs()
    dismissing.dismiss(letters.preview().selection, user=letters.person(), reason=f"{CARD} expired")
    assert AuditEvent.objects.get().reason == "[redacted] expired"


def test_a_duplicates_secrets_are_erased_too(script):
    script.append(len)
    tasks.with_secret.enqueue(7, CARD), tasks.with_secret.enqueue(7, CARD)
    run_jobs()
    assert list(Job.objects.values_list("secrets", flat=True)) == ["", ""]


@pytest.mark.parametrize("own_key", [False, True])
def test_an_old_key_can_be_retired_after_rekey(settings, script, own_key):
    script.append(lambda card: card == CARD)
    tasks.with_secret.enqueue(7, CARD)
    if own_key:
        settings.DEADLETTER = {"ENCRYPTION_KEYS": ["ours"]}
    else:
        settings.SECRET_KEY, settings.SECRET_KEY_FALLBACKS = "new", [settings.SECRET_KEY]

    assert rekey() == {"rekeyed": 1, "unreadable": 0}

    settings.SECRET_KEY, settings.SECRET_KEY_FALLBACKS = "new", []
    assert run_jobs()[0].return_value is True


class KeepsTheUrl:
    def capture(self, task):
        return {"url": f"/pay/{CARD}"}


def test_metadata_that_repeats_a_secret_is_encrypted_and_rekeyed(settings, script):
    settings.DEADLETTER = {"MIDDLEWARE": [f"{__name__}.KeepsTheUrl"]}
    script.append(lambda card: current_job().metadata == {"url": f"/pay/{card}"})
    tasks.with_secret.enqueue(7, CARD)
    assert CARD not in dump()

    settings.SECRET_KEY, settings.SECRET_KEY_FALLBACKS = "new", [settings.SECRET_KEY]
    rekey()
    settings.SECRET_KEY_FALLBACKS = []

    assert run_jobs()[0].return_value is True


def test_what_cannot_be_decrypted_is_kept_and_its_dead_letter_says_so(settings, db):
    tasks.with_secret.enqueue(7, CARD)
    stored = Job.objects.get().secrets
    settings.SECRET_KEY = "the old one is lost"

    with pytest.raises(CommandError, match="cannot be decrypted"):
        rekey()
    run_jobs()

    letter = DeadLetter.objects.get()
    assert (letter.category, letter.reason) == ("unknown_task", "cannot_decrypt")
    assert letter.job.secrets == stored
    assert redacted.values_of(letter.job, 100)["arguments"] == {"order_id": 7, "card": "[redacted]"}


def test_a_job_whose_task_is_gone_still_hides_its_positional_secrets(db):
    tasks.with_secret.enqueue(7, CARD)
    Job.objects.update(task="gone.task")
    assert redacted.values_of(Job.objects.get(), 100)["arguments"]["card"] == "[redacted]"


@pytest.mark.parametrize(
    ("rule", "shown"),
    [
        ("{order_id:03}x{card:.5}", "007x[redacted]"),
        ("mail:{note}", "mail:a***@example.com"),
        (lambda order_id, card, note: card.upper(), "sha256:"),
    ],
)
def test_a_key_shows_no_secret_and_no_address(settings, db, rule, shown):
    settings.DEADLETTER = {"OVERRIDES": {tasks.with_secret.module_path: {"idempotency_key": rule}}}
    tasks.with_secret.enqueue(7, CARD, "alex@example.com")
    assert Job.objects.get().idempotency_key.startswith(shown)
