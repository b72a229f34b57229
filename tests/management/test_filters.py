"""The options that every subcommand which chooses dead letters takes."""

import pytest

from django_deadletter import errors
from django_deadletter.management.commands.deadletter import Command
from django_deadletter.models import DeadLetter, Job
from tests.support.letters import dead, states
from tests.testapp import tasks

pytestmark = pytest.mark.usefixtures("policy", "script")

KEYED = "tests.testapp.tasks.keyed"
YES = ("--yes", "--as", "operator\r", "--reason", "too old")


def test_every_subcommand_that_chooses_dead_letters_takes_the_same_options():
    parsers = Command().create_parser("", "")._subparsers._group_actions[0].choices
    flags = {name: set(parser._option_string_actions) for name, parser in parsers.items()}
    choosers = {name for name in flags if "--category" in flags[name]}
    assert choosers == {
        "list",
        "export",
        "groups",
        "replay",
        "dismiss",
        "settle",
        "renamed",
        "undo",
    }
    assert all(flags["list"] - flags[name] <= {"--limit"} for name in choosers)


def test_a_filter_chooses_the_same_for_reading_and_for_changing(deadletter):
    dead()
    wanted = dead(7, task=tasks.keyed, error=errors.NotFound(reason="gone"))
    DeadLetter.objects.filter(pk=wanted.pk).update(died_at="2999-01-01T12:00Z", owner="pay")
    for options in (
        ["--task", f" {KEYED} \r"],
        ["--since", "2998-12-31\r"],
        ["--category", "not_found "],
        ["--error-type", "NotFound"],
        ["--error-reason", "gone\n"],
        ["--owner", "pay", "--queue", "default "],
        ["--group", f"{wanted.fingerprint}\r"],
        ["--search", "order 7"],
        [f"{wanted.pk}\r"],
    ):
        for command in ("list", "replay", "dismiss"):
            found = deadletter(command, *options, "--json")[1]["dead_letters"]
            assert [letter["id"] for letter in found] == [wanted.pk], (command, options)
    assert deadletter("dismiss", "--before", "2998-12-31", *YES)[0] == 0
    assert states(DeadLetter) == ["dismissed", "open"]


@pytest.mark.parametrize("command", ["replay", "list"])
def test_a_name_that_no_code_and_no_job_has_is_refused_with_the_closest(deadletter, command):
    group = dead().fingerprint
    for model in (Job, DeadLetter):
        model.objects.update(task="shop.removed")
    for flag, typed, meant in (
        ("--task", f"{KEYED}d", KEYED),
        ("--task", "keyd", KEYED),
        ("--task", "shop.removd", "shop.removed"),
        ("--queue", "mial", "mail"),
        ("--group", group[:-1], group),
    ):
        code, text = deadletter(command, flag, typed)
        assert (code, f"{typed!r} (did you mean {meant!r}?)" in text) == (1, True), text
    assert deadletter(command, "--task", "shop.removed", "--json")[1]["matched"] == 1
    assert deadletter(command, "--task", KEYED, "--json")[1]["matched"] == 0


def test_an_empty_value_never_widens_a_change(deadletter):
    dead()
    for options in (
        ["--task="],
        ["--tag="],
        ["--since="],
        ["--all", "--search= "],
        ["--state=open"],
    ):
        deadletter("dismiss", *options, *YES)
        assert states(DeadLetter) == ["open"], options


def test_groups_is_bounded_and_says_so(deadletter):
    for n in range(51):
        dead(error=type(f"Error{n}", (Exception,), {})())
    data = deadletter("groups", "--json")[1]
    assert (data["matched"], len(data["groups"])) == (51, 50)
    assert "the largest 2 of 51 groups; --limit" in deadletter("groups", "--limit", 2)[1]
    assert "--limit" not in deadletter("groups", "--limit", 51)[1]
    assert deadletter("groups", "--task", KEYED) == (0, "No failure group matches.\n")
