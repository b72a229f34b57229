"""At DEBUG, Django logs a template's whole context for each variable that it lacks."""

import logging

from django_deadletter.models import Key
from django_deadletter.services import pausing
from tests.support import doubts
from tests.support.letters import dead, for_all, hidden_in, selection_in, url
from tests.testapp import tasks

TYPED = "zebra81"


def test_nothing_that_is_typed_into_a_form_is_logged(admin_client, admin_user, script, caplog):
    letter, _other, doubted = dead(7, note="old", task=tasks.keyed), dead(), doubts.in_doubt()
    job = tasks.echo.enqueue().id
    pausing.pause(Key.Kind.QUEUE_PAUSE, "default", user=admin_user, reason="a deploy")
    # Too long, so that each form is shown again.
    typed = dict.fromkeys(["reason", "note", "owner", "result", "until", "at"], f"{TYPED} " * 300)
    posts = [(url(f"deadletter_{name}", letter.pk), typed) for name in ("note", "assign", "reveal")]
    cancel = {**typed, "selection": selection_in(admin_client.get(url("job_cancel", job)))}
    posts += [(url("job_cancel", job), cancel), (url("pause_new"), typed)]
    posts.append((url("pause_resume", Key.objects.get(kind="queue_pause").pk), typed))
    for name, *ids in ["replay"], ["dismiss"], ["resolve"], ["settle", doubted.pk]:
        address = url(f"deadletter_{name}", *ids) if ids else for_all(name)
        selection = selection_in(admin_client.get(address))
        posts.append((url(f"deadletter_{name}"), {**typed, "selection": selection}))
    everything = hidden_in(admin_client.get(for_all("replay")))
    for button in {}, {"dry_run": ""}, {"back": ""}:
        posts.append((url("deadletter_replay"), {**everything, "reason": TYPED, **button}))
    edit = {"revision": letter.revision, "value.note": TYPED, "timeout": "never"}
    posts.append((url("deadletter_edit", letter.pk), edit))

    caplog.set_level(logging.DEBUG, "django.template")
    for address, data in posts:
        caplog.clear()
        assert TYPED in admin_client.post(address, data).text, address
        assert "'breadcrumbs'" in caplog.text
        assert TYPED not in caplog.text, address
