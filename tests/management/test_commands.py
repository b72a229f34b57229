import os
from datetime import timedelta

import pytest
from django.core.management import call_command
from django.utils import timezone

from django_deadletter import errors
from django_deadletter.models import AuditEvent, BacklogPeak, DeadLetter, Job, Replay
from django_deadletter.services.replay import driver
from tests.support import inline
from tests.support.letters import dead, many_dead, person, states
from tests.testapp import tasks

pytestmark = pytest.mark.usefixtures("policy", "script")

YES = ("--yes", "--as", "operator", "--reason", "the provider is back")


@pytest.mark.parametrize("options", [(), YES[1:], ("--dry-run", "--yes"), ("--dry-run", *YES)])
def test_without_yes_or_with_dry_run_it_only_previews(deadletter, options):
    dead()
    choice = dead(error=errors.InvalidInput())
    code, output = deadletter("replay", "--all", *options)
    assert code == 0
    assert "2 dead letters: 1 ready, 1 in need of a choice, 0 blocked." in output
    assert "tests.testapp.tasks.scripted (side effects unknown)" in output
    assert f"Needs --force. Its error is not retryable:\n  dead letter {choice.pk}," in output
    assert (states(DeadLetter), AuditEvent.objects.count()) == (["open", "open"], 0)


def test_one_dead_letter_is_replayed_at_once_with_who_and_why(deadletter):
    code, output = deadletter("replay", dead().pk, *YES)
    assert (code, states(Job)) == (0, ["queued"])
    assert "of 1 dead letter starts now." in output
    event = AuditEvent.objects.get()
    assert (event.actor, event.reason) == ("operator", "the provider is back")


@pytest.mark.parametrize(("options", "released"), [((), 0), (("--now",), 2)])
def test_a_bulk_replay_is_delayed_unless_now_is_given(deadletter, options, released):
    many_dead(2)
    code, data = deadletter("replay", "--all", "--json", *YES, *options)
    assert (code, data["replayed"], data["replay"]) == (0, 2, Replay.objects.get().pk)
    assert driver.drive() == released


def test_task_and_category_narrow_each_other_and_match_only_open_dead_letters(deadletter):
    dead(error=errors.NotFound())
    dead(1, task=tasks.keyed)
    wanted = dead(2, task=tasks.keyed, error=errors.NotFound())
    filters = ("--task", "tests.testapp.tasks.keyed", "--category", "not_found", "--json")
    _, data = deadletter("replay", *filters, "--force", *YES)
    assert [letter["id"] for letter in data["dead_letters"]] == [wanted.pk]
    code, data = deadletter("replay", *filters, "--force", *YES)
    assert (code, data["matched"]) == (0, 0)


def test_force_is_the_explicit_choice_and_never_lifts_a_block(deadletter):
    choice = dead(error=errors.InvalidInput())
    blocked = dead(7, task=tasks.keyed)
    newer = int(tasks.keyed.enqueue(7).id)
    assert deadletter("replay", "--all", *YES)[0] == 3

    code, data = deadletter("replay", choice.pk, blocked.pk, "--force", "--json", *YES)
    assert (code, states(DeadLetter)) == (3, ["replaying", "open"])
    left = data["dead_letters"][-1]
    assert (left["verdict"], left["cause"], left["other_job"]) == ("blocked", "key_in_use", newer)


def test_a_filter_that_also_matches_some_that_cannot_run_succeeds(deadletter):
    dead()
    dead(error=errors.InvalidInput())
    assert deadletter("replay", "--all", *YES)[0] == 0
    assert states(DeadLetter) == ["replaying", "open"]


def test_running_it_again_says_who_did_it(deadletter):
    letter = dead()
    deadletter("replay", letter.pk, *YES)
    code, output = deadletter("replay", letter.pk, *YES)
    assert (code, Replay.objects.count()) == (3, 1)
    assert "Replayed by operator" in output


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ((), 2, "Give either dead letter ids"),
        ((1, "--all"), 2, "Give either dead letter ids"),
        ((2**63,), 2, "expected a number from 1"),
        (("--category", "nonsense"), 2, "invalid choice"),
        (("--all", "--yes"), 2, "--yes needs --as USERNAME and --reason TEXT"),
        ((10**12, *YES), 1, "There is no dead letter 1000000000000"),
        (("--all", *YES, "--as", "nobody"), 1, "There is no user 'nobody'"),
        (("--all", *YES, "--as", "viewer"), 1, "django_deadletter.replay_deadletter"),
        (("--all", *YES, "--reason", " "), 1, "Give a reason"),
    ],
)
def test_a_refusal_says_why_and_changes_nothing(deadletter, arguments, code, message):
    dead()
    person("viewer", "viewers")
    result = deadletter("replay", *arguments)
    assert result[0] == code
    assert message in result[1]
    assert states(DeadLetter) == ["open"]


def test_a_refusal_is_json_too(deadletter):
    assert deadletter("replay", 5, "--json") == (1, {"error": "There is no dead letter 5."})


def test_a_task_name_cannot_forge_a_line_or_move_the_cursor(deadletter):
    dead()
    DeadLetter.objects.update(task="gone\n\x1b[2Jforged")
    assert "gone\\n\\x1b[2Jforged" in deadletter("replay", "--all")[1]


def test_djangos_own_options_may_come_last(deadletter):
    assert deadletter("replay", "--all", "--no-color", "-v", 0, "--skip-checks")[0] == 0


def test_reap_runs_one_pass_of_maintenance(deadletter):
    tasks.echo.using(run_after=timezone.now() + timedelta(hours=1)).enqueue()
    inline.skip_waits()
    code, counts = deadletter("reap", "--json")
    done = {step: count for step, count in counts.items() if count}
    assert (code, done, states(Job)) == (0, {"promoted": 1, "sampled": 1}, ["queued"])
    # The backlog is sampled once in each period, and the next may have begun.
    BacklogPeak.objects.all().delete()
    again = [f"{step}: {int(step == 'sampled')}" for step in counts]
    assert deadletter("reap")[1].splitlines() == again


@pytest.mark.parametrize("arguments", [["list"], ["list", "--json"], ["export"]])
def test_a_reader_that_has_had_enough_is_no_error(arguments):
    dead()
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        call_command("deadletter", *arguments, stdout=pipe)
        assert os.path.samestat(os.fstat(writer), os.stat(os.devnull))
