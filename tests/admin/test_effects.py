import pytest

from django_deadletter import effect
from django_deadletter.models import AuditEvent, Effect
from tests.support.doubts import in_doubt, run, time_out
from tests.support.forms import address_of
from tests.support.letters import dead, for_all, person, selection_in, states, url
from tests.testapp import tasks

pytestmark = pytest.mark.usefixtures("policy", "script")


@pytest.fixture(autouse=True)
def lead(db, client):
    client.force_login(person("lead", "supervisors"))


def answer(client, page, **fields):
    fields = {"selection": selection_in(page), "happened": "yes", "reason": "asked", **fields}
    return client.post(address_of(page), fields, follow=True)


def pages_of(letter):
    return [
        url("deadletter_change", letter.pk),
        url("job_change", letter.job_id),
        url("deadletter_replay", letter.pk),
    ]


def test_each_page_of_a_job_shows_its_effects_redacted(client):
    def handler(card):
        effect("charge", lambda key: {"id": "ch_1", "password": "marked-one"})
        effect("save", lambda key: {"source": card})
        effect("mail marked.three@example.com", time_out)

    letter = run(handler, 7, "marked-two", task=tasks.with_secret)
    for page in pages_of(letter):
        html = client.get(page).text
        assert all(text in html for text in ("ch_1", "Done, so a replay skips it", "In doubt"))
        assert not any(text in html for text in ("marked-one", "marked-two"))
        assert '<th scope="row">mail marked.three' not in html


@pytest.mark.parametrize(
    ("declared", "risk"), [(["mails"], "may repeat: mails"), (None, "side effects unknown")]
)
def test_without_recorded_effects_each_page_names_the_risk(client, policy, declared, risk):
    policy(side_effects=declared)
    assert all(risk in client.get(page).text for page in pages_of(dead()))


def test_a_bulk_preview_counts_the_effects(client):
    in_doubt()
    in_doubt()
    html = client.get(for_all("replay")).text
    for cell in "charge</th>", 'so skipped">0<', 'Will run">0<', 'In doubt">2<':
        assert cell in html


def test_one_effect_is_looked_up_and_settled_with_its_result(client):
    letter = in_doubt()
    page = client.get(url("deadletter_settle", letter.pk))
    assert Effect.objects.get().key in page.text
    assert "no answer" in page.text
    assert page.text.count(" checked") == 1  # The only effect, and neither answer.

    done = answer(client, page, result='{"id": "ch_9"}')
    assert all(text in done.text for text in ("ready to be replayed", "ch_9", "settled by lead"))
    entry = client.get(url("auditevent_change", AuditEvent.objects.get().pk)).text
    assert "It happened, and a result was given" in entry
    assert "no longer in doubt" in answer(client, page, happened="no").text


def test_a_failure_group_is_settled_from_one_of_its_dead_letters(client):
    letter = in_doubt()
    in_doubt()
    in_doubt(7, task=tasks.keyed)
    link = f"{url('deadletter_settle')}?fingerprint={letter.fingerprint}"
    assert link in client.get(url("deadletter_change", letter.pk)).text
    answer(client, client.get(link), happened="no")
    assert states(Effect) == ["not_performed", "not_performed", "started"]


def test_a_selection_with_two_effect_names_settles_only_the_chosen_one(client):
    chosen = [in_doubt().pk, in_doubt(name="receipt").pk, dead().pk]
    in_doubt()
    page = client.post(
        url("deadletter_changelist"), {"action": "settle", "_selected_action": chosen}, follow=True
    )
    assert " checked" not in page.text
    answer(client, page)
    assert states(Effect) == ["done", "started", "started"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"happened": ""}, "Say whether it happened"),
        ({"reason": ""}, "Give a reason"),
        ({"result": "{"}, "The result is not valid"),
        ({"selection": ""}, "That preview is not valid"),
        ({"selection": f"{10**30}:x"}, "That preview is not valid"),
    ],
)
def test_a_bad_form_says_why_and_changes_nothing(client, fields, message):
    page = client.get(url("deadletter_settle", in_doubt().pk))
    assert message in answer(client, page, **fields).text
    assert states(Effect) == ["started"]


def test_a_preview_of_one_effect_does_not_confirm_another(client):
    page = client.get(url("deadletter_settle", in_doubt().pk))
    in_doubt(name="receipt")
    other = f"{Effect.objects.last().pk}:{selection_in(page).partition(':')[2]}"
    assert "That preview is not valid" in answer(client, page, selection=other).text


def test_an_operator_is_neither_offered_nor_allowed_to_settle(client):
    letter = in_doubt()
    page = client.get(url("deadletter_settle", letter.pk))
    client.force_login(person())
    assert "/settle/" not in client.get(url("deadletter_change", letter.pk)).text
    assert client.get(for_all("settle")).status_code == 403
    assert answer(client, page).status_code == 403
