"""What single actions say and keep. test_guarantees.py has what all of them do."""

import html
from datetime import timedelta

import pytest
from django.core.exceptions import ValidationError
from django.core.validators import validate_email
from django.utils import timezone

from django_deadletter import enqueue_many, errors
from django_deadletter.models import Attempt, AuditEvent, DeadLetter, Key, Replay
from django_deadletter.services import pausing
from tests.support import doubts, inline
from tests.support.forms import address_of, form_on, told
from tests.support.letters import dead, for_all, person, replay, states, url
from tests.testapp import tasks

pytestmark = pytest.mark.usefixtures("policy", "script", "lead")
MAIL = (Key.Kind.QUEUE_PAUSE, "mail")


def opened(client, address):
    return form_on(client.get(address), address)


def test_the_same_note_from_a_new_form_is_a_second_note(client):
    address = url("deadletter_note", dead().pk)
    opened(client, address).send(client), opened(client, address).send(client)
    assert AuditEvent.objects.count() == 2


def test_a_second_pause_shows_the_first_and_replaces_it_only_when_confirmed(client):
    form = opened(client, url("pause_new"))
    pausing.pause(*MAIL, user=person("kim"), reason="the provider is down")
    until = f"{timezone.now() + timedelta(hours=1):%Y-%m-%dT%H:%M}"

    asked = form.send(client, what="queue:mail", until=until, reason="a deploy")
    assert "by <strong>kim</strong>, because: the provider is down" in asked.text
    assert Key.objects.values_list("note", "paused_until").get() == ("the provider is down", None)

    form_on(asked, form.address).send(client)
    assert Key.objects.get(paused_until__isnull=False).note == "a deploy"


def test_an_old_resume_form_does_not_end_a_new_pause(client):
    who = {"user": person("kim"), "reason": "a deploy"}
    pausing.pause(*MAIL, **who)
    form = opened(client, url("pause_resume", Key.objects.get().pk))
    pausing.resume(Key.objects.get(), **who)
    assert told(form.send(client)) == "That is no longer paused."
    pausing.pause(*MAIL, user=person("sam"), reason="a leak")

    asked = form.send(client, reason="it is deployed")
    assert "by <strong>sam</strong>, because: a leak" in asked.text and pausing.keys_of(*MAIL)
    form_on(asked, form.address).send(client)
    assert AuditEvent.objects.latest("pk").reason == "it is deployed"
    assert not pausing.keys_of(*MAIL)


def all_but_sam(user, action):
    return {} if (user.username, action) == ("sam", "edit") else None


def test_an_operator_is_told_who_may_edit_and_can_assign_it_to_them(client, settings):
    settings.DEADLETTER = {"ACCESS": f"{__name__}.all_but_sam"}
    letter = dead(error=errors.InvalidInput("a bad address"))
    person("sam", "supervisors")
    client.force_login(person())
    assign = url("deadletter_assign", letter.pk) + "?owner=lead"
    for name, status in ("deadletter_change", 200), ("deadletter_edit", 403):
        page = client.get(url(name, letter.pk))
        assert (page.status_code, page.context["people"]) == (status, ["lead"])
        assert page.text.count("button default") == 1
        assert f'<a class="button default" href="{assign}">' in page.text
    opened(client, assign).send(client)
    assert DeadLetter.objects.get().owner == "lead"


def sam_has_another_tenant(user, action):
    return {"tags": ["tenant:2"]} if user.username == "sam" else None


def test_a_refusal_names_nobody_from_whom_access_keeps_that_row(client, settings):
    settings.DEADLETTER = {"ACCESS": f"{__name__}.sam_has_another_tenant"}
    letter, job = dead(), tasks.echo.enqueue()
    person("sam", "supervisors")
    client.force_login(person("viewer", "viewers"))
    addresses = [url(f"deadletter_{name}", letter.pk) for name in ("replay", "dismiss", "settle")]
    for address in *addresses, url("job_cancel", job.id), url("job_run_now", job.id):
        page = client.get(address)
        assert (page.status_code, page.context["people"]) == (403, ["lead"]), address


def tenant_by_name(user, action):
    return None if user.username == "lead" else {"tags": [f"tenant:{user.username[-1]}"]}


def test_a_refusal_for_a_whole_list_names_nobody_of_another_tenant(client, settings):
    settings.DEADLETTER = {"ACCESS": f"{__name__}.tenant_by_name"}
    person("operator1", "operators"), person("operator2", "operators")
    client.force_login(person("viewer1", "viewers"))
    page = client.get(url("deadletter_dismiss"), {"scope": "list"})
    assert (page.status_code, sorted(page.context["people"])) == (403, ["lead", "operator1"])


def test_a_page_that_is_closed_says_why_and_names_nobody_to_an_outsider(client, lead, policy):
    policy(needs_approval=True)
    made = replay(lead, dead()).replay
    own = client.post(url("replay_approve", made.pk), {"reason": "x"})
    assert (own.status_code, "Nobody approves their own" in own.text) == (403, True)

    client.force_login(person("outsider", None))
    page = client.get(url("replay_change", made.pk))
    assert (page.status_code, "<code>view_replay</code>" in page.text) == (403, True)
    assert "people" not in page.context


def edit(client, letter, to):
    address = url("deadletter_edit", letter.pk)
    return form_on(opened(client, address).send(client, **{"value.to": to}), address)


def test_saving_an_edit_says_in_words_what_a_dry_run_finds(client, policy):
    letter = dead(to="nobody", error=errors.InvalidInput())
    policy(precheck=lambda **arguments: validate_email(arguments["to"]))
    form = edit(client, letter, "still nobody")
    for _click in range(2):
        answer = form.send(client)
        assert told(answer).endswith("a replay would fail: Enter a valid email address.")
        assert address_of(answer) == url("deadletter_edit", letter.pk)

    answer = edit(client, letter, "sam@example.org").send(client)
    assert "A dry run found nothing wrong" in told(answer)
    assert address_of(answer) == url("deadletter_replay", letter.pk)


def test_a_validation_error_of_several_fields_is_stored_in_words():
    error = ValidationError({"to": ["Too long.", "Not known."], "__all__": ["Too late."]})
    dead(error=error)
    assert Attempt.objects.get().message == "to: Too long. Not known. Too late."


def test_going_back_from_an_edits_changes_keeps_what_was_typed(client):
    form = edit(client, dead(to="nobody"), "somebody")
    again = form_on(form.send(client, back="", reason="a typo"), form.address)
    assert again.fields["value.to"] == "somebody"
    assert form_on(again.send(client), form.address).fields["reason"] == "a typo"
    assert not AuditEvent.objects.exists()


@pytest.mark.parametrize("action", ["dismiss", "resolve"])
def test_closing_says_what_it_leaves_unsettled_and_what_it_releases(client, settings, action):
    settings.DEADLETTER = {"OVERRIDES": {tasks.flows.module_path: {"ordering_key": "a:{key}"}}}
    plain, doubted, ordered = dead(), doubts.in_doubt(), dead(task=tasks.flows)
    enqueue_many(tasks.flows, [{}, {}, {"key": "another"}])
    inline.claim(2)

    def cautions(*letter):
        address = url(f"deadletter_{action}", *letter) if letter else for_all(action)
        return [text[:44] for text in client.get(address).context["cautions"]]

    assert cautions(plain.pk) == []
    assert cautions(doubted.pk) == ["1 dead letter has an effect in doubt, and cl"]
    assert cautions(ordered.pk) == ["2 later jobs with the same ordering key wait"]
    assert cautions() == cautions(doubted.pk) + cautions(ordered.pk)


def test_the_commands_previews_give_the_same_warnings(deadletter, lead):
    assert "does not settle that" in deadletter("dismiss", doubts.in_doubt().pk)[1]
    assert "paused already" not in deadletter("pause", "--queue", "mail")[1]
    pausing.pause(*MAIL, user=lead, reason="a deploy")
    assert "paused already" in deadletter("pause", "--queue", "mail")[1]


def test_a_dry_run_and_going_back_keep_the_blocked_rows_and_what_was_typed(client, lead):
    dead(), dead(), doubts.in_doubt()
    address = for_all("replay")
    page = opened(client, address).send(client, dry_run="", reason="it is back", start="now")
    assert "Blocked: 1" in page.text and "One of its effects is in doubt" in page.text

    # One that becomes ready meanwhile was never offered, so it stays out.
    doubts.settle(lead)
    page = form_on(form_on(page, address).send(client), address).send(client, back="")
    form = form_on(page, address)
    assert "Blocked: 1" in page.text
    assert (form.fields["reason"], form.fields["start"]) == ("it is back", "now")
    form_on(form.send(client), address).send(client)
    assert (states(DeadLetter), Replay.objects.count()) == (["replaying", "replaying", "open"], 1)


def test_the_list_hands_its_filters_to_the_actions_of_a_dead_letter(client):
    letter = dead()
    kept = "?_changelist_filters=state%3Dall"
    address = url("deadletter_change", letter.pk) + kept
    assert address in html.unescape(client.get(url("deadletter_changelist") + "?state=all").text)
    page = client.get(address).text
    for name in "replay", "dismiss", "edit", "note":
        assert f'href="{url(f"deadletter_{name}", letter.pk)}{kept}"' in page


def test_a_page_with_a_warning_does_not_refresh_until_it_is_asked_to(client):
    _first, _second, taken = dead(), dead(), dead()
    address = for_all("replay")
    form = opened(client, address)
    replay(person("kim"), taken)
    page = form_on(form.send(client), address).send(client)
    assert "1 dead letter was left out" in told(page) and "Keep this page up to date" in page.text
    refresh = 'http-equiv="refresh"'
    assert (refresh in page.text, refresh in client.get(address_of(page)).text) == (False, True)


def test_a_command_too_says_when_it_has_masked_part_of_the_reason(deadletter):
    for reason, is_masked in ("Password: reset by IT", True), ("it is obsolete", False):
        code, text = deadletter("dismiss", dead().pk, "--yes", "--as=lead", "--reason", reason)
        assert (code, "so it reads: “Password: [redacted]" in text) == (0, is_masked)
