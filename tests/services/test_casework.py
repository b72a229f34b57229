import html
import re

import pytest
from django.core.exceptions import PermissionDenied

from django_deadletter import errors
from django_deadletter.models import AuditEvent, DeadLetter, Job
from django_deadletter.services import casework, dismissing
from django_deadletter.services.replay import starting
from django_deadletter.store import audit
from tests.services.test_editing import arguments, edit, invite, invited, override
from tests.support import inline
from tests.support.letters import (
    dead,
    many_dead,
    person,
    preview,
    replay,
    selection_in,
    states,
    url,
)


@pytest.fixture(autouse=True)
def lead(script, client):
    client.force_login(user := person("lead", "supervisors"))
    return user


def told(response):
    return [str(message) for message in response.context["messages"]]


def log():
    return list(AuditEvent.objects.order_by("pk").values_list("action", "count", "reason"))


def reopen(user):
    plan = casework.preview_reopening(DeadLetter.objects.all())
    return casework.reopen(plan.selection, user=user, reason="a mistake"), plan


# Closing and reopening


def test_a_selection_is_resolved_by_hand_and_reopened_from_the_list(client):
    many_dead(3)
    chosen = list(DeadLetter.objects.order_by("pk").values_list("pk", flat=True)[:2])
    for action, state in ("resolve", "resolved"), ("reopen", "open"):
        fields = {"action": action, "_selected_action": chosen}
        page = client.post(url("deadletter_changelist") + "?state=all", fields, follow=True)
        fields = {"selection": selection_in(page), "reason": action}
        for _twice in range(2):
            again = client.post(url(f"deadletter_{action}"), fields, follow=True)
        assert "by lead" in told(again)[0]
        assert (states(DeadLetter), states(Job)) == ([state, state, "open"], ["dead"] * 3)
    assert log() == [("resolve", 2, "resolve"), ("reopen", 2, "reopen")]


def test_all_that_match_are_resolved_and_reopened_without_javascript(client):
    many_dead(2)
    for query, action, state in (
        ("?state=open", "resolve", "resolved"),
        ("?state=resolved", "reopen", "open"),
    ):
        address = url(f"deadletter_{action}") + query
        assert address in client.get(url("deadletter_changelist") + query).text
        client.post(address, {"selection": selection_in(client.get(address)), "reason": "x"})
        assert states(DeadLetter) == [state] * 2


def test_a_reopened_dead_letter_is_replayed_with_its_secrets(lead, script):
    letter = invited()
    dismissing.dismiss(preview().selection, user=lead, reason="obsolete")
    assert reopen(lead)[0].done
    assert arguments(letter)["phrase"] == "open sesame"
    script.append("done")
    replay(lead, force=True)
    inline.drain()
    assert states(Job) == ["succeeded"]


def test_only_a_closed_dead_letter_whose_job_is_still_dead_is_reopened(lead, script, client):
    succeeded = dead()
    script.append("done")
    replay(lead)
    inline.drain()
    still_open = dead()
    receipt, plan = reopen(lead)
    assert [verdict.cause for verdict in plan.verdicts] == ["job_not_dead", "not_closed"]
    crafted = dict(DeadLetter.objects.values_list("pk", "revision"))
    assert not receipt.done and not casework.reopen(crafted, user=lead, reason="x").done
    assert states(DeadLetter) == ["resolved", "open"]
    for letter in succeeded, still_open:
        assert "/reopen/" not in client.get(url("deadletter_change", letter.pk)).text


@pytest.mark.parametrize(("flags", "state"), [([], "dismissed"), (["--resolved"], "resolved")])
def test_the_command_previews_and_then_closes(deadletter, flags, state):
    letter = dead()
    code, output = deadletter("dismiss", "--all", *flags)
    assert (code, states(DeadLetter)) == (0, ["open"]) and "This was a preview" in output
    assert deadletter("dismiss", "--all", "--yes")[0] == 2
    person("viewer", "viewers")
    assert deadletter("dismiss", "--all", *flags, "--yes", "--as=viewer", "--reason=old")[0] == 1

    confirmed = (letter.pk, *flags, "--yes", "--as=operator", "--reason=old")
    code, data = deadletter("dismiss", *confirmed, "--json")
    assert (code, data[state], states(DeadLetter)) == (0, 1, [state])
    code, output = deadletter("dismiss", *confirmed)
    assert (code, len(log())) == (3, 1) and "by operator" in output


# Owners and notes


def test_an_owner_and_a_note_are_audited_and_leave_previews_fresh(client, lead, script):
    letter, plan = dead(), preview()
    client.post(url("deadletter_assign", letter.pk), {"owner": " <b>billing</b> "})
    client.post(url("deadletter_assign", letter.pk), {"owner": "", "to_me": "1"})
    page = client.post(url("deadletter_note", letter.pk), {"note": "<i>asked</i>"}, follow=True)
    assert "&lt;i&gt;asked" in page.text and "<b>billing" not in page.text
    owners = [e.details["changes"][0] for e in AuditEvent.objects.order_by("pk")[:2]]
    assert [(change["old"], change["new"]) for change in owners] == [
        ("payments", "<b>billing</b>"),
        ("<b>billing</b>", "lead"),
    ]
    script.append(errors.InvalidInput())
    assert starting.replay(plan.selection, user=lead, reason="go").done
    inline.drain()
    assert DeadLetter.objects.get().owner == "lead"


def test_a_note_does_not_hide_who_closed_it_or_repeat_a_secret(lead):
    letter = invited()
    dismissing.dismiss(preview().selection, user=lead, reason="obsolete")
    assert casework.note(letter, "It was open sesame", user=person()).reason == "It was [redacted]"
    assert preview().verdicts[0].detail == "Dismissed by lead"


@pytest.mark.parametrize(
    ("page", "fields", "problem"),
    [
        ("assign", {"owner": "a\0b"}, "one line"),
        ("assign", {"owner": "x" * 201}, "at most 200"),
        ("note", {"note": " "}, "Write a note"),
        ("reveal", {}, "Give a reason"),
    ],
)
def test_bad_input_is_asked_for_again(client, page, fields, problem):
    answer = client.post(url(f"deadletter_{page}", invited().pk), fields)
    assert (problem in answer.text, "sesame" in answer.text, log()) == (True, False, [])


# Revealing


def test_only_a_post_with_a_reason_reveals_and_it_is_audited_and_never_cached(client, lead):
    letter = invited()
    edit(lead, letter, arguments={"to": "kim@example.org"})
    address = url("deadletter_reveal", letter.pk)
    assert "sesame" not in client.get(address, {"reason": "ticket 12"}).text
    page = client.post(address, {"reason": "ticket 12"})
    for text in "open sesame", "kim@example.org", "sam@example.com":
        assert text in page.text
    assert "no-store" in page["Cache-Control"] and "erased" not in page.text
    assert log()[1:] == [("reveal", 1, "ticket 12")]


def test_neither_a_revealed_nor_a_typed_secret_reaches_a_debug_log(client, settings, caplog):
    override(settings, invite, editable=["phrase"])
    letter = invited()
    caplog.set_level("DEBUG", "django.template")
    assert "sesame" in client.post(url("deadletter_reveal", letter.pk), {"reason": "x"}).text
    submit(client, client.get(url("deadletter_edit", letter.pk)), value__phrase="abracadabra")
    assert "'sealed'" in caplog.text and not re.search("sesame|abracadabra", caplog.text)


def test_a_reveal_says_when_the_secrets_are_gone(client):
    letter = invited()
    Job.objects.update(secrets="")
    assert "erased" in client.post(url("deadletter_reveal", letter.pk), {"reason": "x"}).text


def test_nothing_is_revealed_without_its_audit_entry(lead, monkeypatch):
    monkeypatch.setattr(audit, "record", lambda *args, **kwargs: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        casework.reveal(invited(), user=lead, reason="ticket 12")


def nothing_but_viewing(user, action):
    return None if action == "view" else {"tasks": []}


def test_the_services_check_the_permission_and_the_access_hook(lead, settings, client):
    letter, chosen = dead(n=1), preview().selection
    calls = [
        lambda user: dismissing.resolve(chosen, user=user, reason="x"),
        lambda user: casework.reopen(chosen, user=user, reason="x"),
        lambda user: casework.assign(letter, "x", user=user),
        lambda user: casework.note(letter, "x", user=user),
        lambda user: casework.reveal(letter, user=user, reason="x"),
        lambda user: edit(user, letter, arguments={"n": 2}),
    ]
    for user in person("viewer", "viewers"), lead:
        for call in calls:
            with pytest.raises(PermissionDenied):
                call(user)
        settings.DEADLETTER = {"ACCESS": f"{__name__}.nothing_but_viewing"}
    page = client.get(url("deadletter_change", letter.pk)).text
    for name in "edit", "reveal", "assign", "note":
        address = url(f"deadletter_{name}", letter.pk)
        assert (address in page, client.get(address).status_code) == (False, 403)
    assert log() == []


def test_the_log_of_casework_outlives_its_user_and_job_and_cannot_be_overwritten(
    lead, admin_client
):
    letter = dead(n=1)
    edit(lead, letter, arguments={"n": 2})
    before = AuditEvent.objects.values().get()
    for rows in lead, DeadLetter.objects.all(), Job.objects.all():
        rows.delete()
    forged = [AuditEvent(**before | {"actor": "nobody"})]
    conflicts = {"update_conflicts": True, "update_fields": ["actor"], "unique_fields": ["id"]}
    with pytest.raises(TypeError, match="cannot be changed"):
        AuditEvent.objects.bulk_create(forged, **conflicts)
    assert "fixing it" in admin_client.get(url("auditevent_change", before["id"])).text
    assert AuditEvent.objects.values().get(subjects__job_id=letter.job_id) == before


# The pages of an edit


def fields_of(page):
    """What a browser would send."""
    found = re.findall(r'<input type="(?:text|hidden)" name="(.*?)" value="(.*?)"', page.text)
    found += re.findall(r'<textarea[^>]* name="(value.*?)".*?>\n(.*?)</textarea>', page.text, re.S)
    return {name: html.unescape(text).replace("\n", "\r\n") for name, text in found}


def submit(client, page, **typed):
    typed = {name.replace("__", "."): value for name, value in typed.items()}
    return client.post(page.request["PATH_INFO"], fields_of(page) | typed, follow=True)


def test_an_edit_goes_from_its_form_through_the_diff_to_the_replay_preview(client):
    letter = invited()
    form = client.get(url("deadletter_edit", letter.pk))
    assert set(fields_of(form)) == {"csrfmiddlewaretoken", "revision", "value.to"}
    diff = submit(client, form, value__to="s***@example.org", queue="mail", timeout="90")
    assert "s***@example.org" in diff.text and log() == []
    assert "Give a reason" in submit(client, diff).text

    saved = submit(client, diff, reason="wrong domain")
    assert saved.request["PATH_INFO"] == url("deadletter_replay", letter.pk)
    assert arguments(letter)["to"] == "sam@example.org"
    assert Job.objects.values_list("queue", "overrides").get() == ("mail", '{"timeout": 90.0}')
    assert not any("sesame" in page.text or "sam@" in page.text for page in (form, diff, saved))
    assert "Edited by lead" in told(submit(client, diff, reason="twice"))[0]


def test_a_form_sent_back_as_it_came_changes_nothing(client):
    odd = {"lines": "\na\nb\n", "crlf": "a\r\nb", "nul": "\0\ud800", "empty": "", "a b\n": 1.0}
    big = {
        "long": "x " * 10**5,
        "nested": {"token": "t", "nan": float("nan")},
        "html": "</textarea>",
    }
    form = client.get(url("deadletter_edit", dead(1, 2, **odd, **big).pk))
    assert len(form.text) < 50_000
    assert "Nothing was changed" in submit(client, form).text


def test_text_can_be_read_as_json_and_bad_json_is_marked(client):
    letter = dead(count="7", options={})
    form = client.get(url("deadletter_edit", letter.pk))
    again = submit(client, form, value__options="{oops")
    assert "This is not JSON" in again.text and fields_of(again)["value.options"] == "{oops"
    submit(client, submit(client, again, value__options="", json__count="on"), reason="x")
    assert arguments(letter) == {"count": 7}


def test_a_secret_that_was_just_typed_is_not_shown_either(client, settings):
    override(settings, invite, editable=["phrase", "to"])
    letter = invited()
    form = client.get(url("deadletter_edit", letter.pk))
    refused = submit(client, form, value__phrase="abracadabra", value__to="nobody")
    assert "valid email" in refused.text and "type it again" in refused.text
    diff = submit(client, form, value__phrase="abracadabra")
    saved = submit(client, diff, reason="it is abracadabra now")
    assert not any("abracadabra" in page.text for page in (refused, diff, saved))
    assert (arguments(letter)["phrase"], log()) == (
        "abracadabra",
        [("edit", 1, "it is [redacted] now")],
    )


def test_html_stays_text_on_every_page_and_none_needs_inline_code(client):
    text = "=1+1\n<script>alert(1)</script>"
    letter = dead(note=text, **{text: {text: 1}}, error=errors.NotFound(reason=text))
    names = ("resolve", "reopen", "assign", "note", "reveal", "edit")
    pages = [client.get(url(f"deadletter_{name}", letter.pk)) for name in names]
    pages += submit(client, pages[-2], reason=text), submit(client, pages[-1], value__note=text * 2)
    pages += submit(client, pages[-1], reason=text), client.get(url("deadletter_change", letter.pk))
    assert [action for action, _, _ in log()] == ["reveal", "edit"]
    for page in pages:
        assert "&lt;script&gt;alert" in page.text
        assert not re.search(r"<style|<script(?![^>]* src=)| style=| on\w+=", page.text)


def test_a_diff_saves_only_its_own_dead_letter_and_only_unaltered(client):
    one, other = dead(n=1), dead(n=1)
    diff = submit(client, client.get(url("deadletter_edit", one.pk)), value__n="2")
    sealed = fields_of(diff)["edit"]
    for letter, edit_field in (other, sealed), (one, sealed[:-8]), (one, "é"):
        fields = {"edit": edit_field, "reason": "x"}
        answer = client.post(url("deadletter_edit", letter.pk), fields, follow=True)
        assert told(answer) == ["That preview is not valid, so nothing was done."]
    assert log() == []
