"""What a handler logs is marked with its job, and kept with a failed attempt."""

import logging
import threading
from contextlib import suppress
from contextvars import copy_context

import pytest

from django_deadletter import effect, errors
from django_deadletter.core import log_lines
from django_deadletter.execution.dry_run import dry_run
from django_deadletter.execution.failures import describe_loss
from django_deadletter.execution.job_log import Ring
from django_deadletter.execution.run import Host, Run
from django_deadletter.models import Attempt, Job
from django_deadletter.payloads.redaction import Redactor
from django_deadletter.services import erasure
from django_deadletter.store import outcomes
from tests.support import inline
from tests.support.letters import dead, person, url
from tests.testapp import tasks

logger = logging.getLogger("shop.log")


@pytest.fixture
def fail_after(script):
    """Run a job that calls a function and fails. Returns the lines of its attempt."""

    def run(work, **kwargs):
        script.append(lambda: (work(), 1 / 0))
        job_id = tasks.scripted.enqueue(**kwargs).id
        inline.run_once()
        attempt = Attempt.objects.get(job=job_id)
        assert attempt.error_type == "builtins.ZeroDivisionError", attempt.traceback
        return attempt.log_lines

    return run


def messages(lines):
    return [line.message for line in lines]


def test_info_is_kept_and_the_projects_handlers_get_only_what_they_did_before(fail_after, caplog):
    def work():
        logger.debug("too fine")
        logger.info("order %d", 7)
        logging.LoggerAdapter(logger).info("adapted")
        logger.warning("slow")
        logger.warning("own", extra={"attempt": "mine", "job_id": "mine"})

    lines = fail_after(work)
    assert [(x.level, x.logger) for x in lines[1:3]] == [
        ("INFO", "shop.log"),
        ("WARNING", "shop.log"),
    ]
    assert messages(lines) == ["order 7", "adapted", "slow", "own"]
    logger.warning("outside")
    slow, own, outside = (record for record in caplog.records if record.name == logger.name)
    assert (slow.job_id, slow.attempt) == (Job.objects.get().pk, 1)
    assert (slow.task, slow.funcName) == ("tests.testapp.tasks.scripted", "work")
    assert (own.job_id, own.attempt) == ("mine", "mine")
    assert not hasattr(outside, "job_id") and not logger.isEnabledFor(logging.INFO)


def test_a_loggers_own_level_and_filters_decide_but_not_its_propagation(
    fail_after, caplog, monkeypatch
):
    caplog.set_level(logging.WARNING, "noisy")
    monkeypatch.setattr(logger, "propagate", False)
    monkeypatch.setattr(logger, "filters", [lambda record: record.msg != "filtered"])

    def work():
        logging.getLogger("noisy.child").info("silenced")
        logger.info("filtered")
        logger.info("kept")

    assert messages(fail_after(work)) == ["kept"]


def test_each_attempt_has_its_own_lines(script, policy, caplog):
    def flaky():
        logger.warning("try %d", 3 - len(script))
        raise errors.Transient

    script += [flaky, flaky, None]
    tasks.scripted.enqueue()
    inline.drain()
    assert [messages(x.log_lines) for x in Attempt.objects.all()] == [["try 1"], ["try 2"]]
    assert [record.attempt for record in caplog.records if record.name == "shop.log"] == [1, 2]


def test_a_faulty_call_does_not_fail_the_job_and_any_text_is_stored(fail_after):
    def work():
        changing = [1]
        logger.info("%d items", "no number")
        logger.info("reserved", extra={"name": "x"})
        logger.info("%s", changing)
        changing.append(2)
        logger.info("\0\ud800\r\n🙂")
        try:
            raise KeyError("cause")
        except KeyError:
            logger.exception("caught")

    *lines, caught = messages(fail_after(work))
    assert lines == ["%d items (not formatted: TypeError)", "reserved", "[1]", "\\x00\\ud800\r\n🙂"]
    assert caught.startswith("caught\nTraceback") and caught.endswith("KeyError: 'cause'")


@pytest.mark.parametrize(("text", "kept"), [("x", 100), ("é " * 500, 10), ("\x01 " * 5000, 4)])
def test_only_the_last_lines_are_kept(fail_after, text, kept):
    lines = fail_after(lambda: [logger.info("%d %s", n, text) for n in range(1, 151)])
    assert [line.number for line in lines] == list(range(151 - kept, 151))
    assert all(line.message.startswith(f"{line.number} ") for line in lines)
    assert len(Attempt.objects.get().log.encode()) <= log_lines.MOST_BYTES


def test_no_cut_leaves_a_part_of_a_secret(fail_after, policy):
    policy(secret_args=["phrase"])
    phrase = "zq" * 20

    def work():
        logger.info("%s sk_live_%s %s", "é " * 680, "zq" * 1000, "é " * 600)
        logger.info("%s", f"{phrase} " * 1000)
        logging.getLogger(f"user.{phrase}").info("Password: zq and zq")

    assert len(fail_after(work, phrase=phrase)) == 3
    assert "zq" not in Attempt.objects.get().log


def test_a_write_that_a_kill_cut_off_spoils_no_line():
    ring = Ring.private()
    for number in range(1, 60):
        ring.write(log_lines.LogLine(number, 0, "INFO", "", "x" * 1000).encode())
        whole, written = ring.lines(), ring._written[0]
        ring.write(b"y" * 4096)
        ring._written[0] = written
        assert ring.lines() == whole and whole[-1].number == number


def test_what_outlives_a_job_never_logs_for_the_next(fail_after):
    go, contexts = threading.Event(), []
    thread = threading.Thread(target=lambda: go.wait() and logger.warning("late thread"))

    def first():
        thread.start()
        contexts.append(copy_context())

    def second():
        go.set()
        thread.join()
        contexts[0].run(logger.warning, "late callback")
        (own := threading.Thread(target=logger.info, args=["own thread"])).start()
        own.join()

    assert (fail_after(first), messages(fail_after(second))) == ([], ["own thread"])


@pytest.mark.parametrize("options", [{}, {"atomic": True}])
def test_a_success_or_a_skip_keeps_its_lines_only_if_its_task_asks(
    script, policy, options, monkeypatch
):
    def skip():
        logger.info("skipping")
        raise errors.Skip

    def run(*steps):
        script.extend(steps)
        ids = [tasks.scripted.enqueue().id for _ in steps]
        inline.run_once()
        return [messages(Job.objects.get(pk=pk).log_lines) for pk in ids]

    policy(keep_log=True, **options)
    kept = run(lambda: logger.info("token=zq"), skip, None)
    assert kept == [["token=[redacted]"], ["skipping"], []]
    policy(**options)
    assert run(skip) == [[]]
    monkeypatch.delattr(Redactor, "text")
    assert run(lambda: logger.info("done")) == [[]]
    assert not Attempt.objects.exists()


def test_a_handler_that_returns_with_an_effect_in_doubt_keeps_its_lines(script):
    def charge(key):
        logger.info("charging")
        raise TimeoutError

    def work():
        with suppress(TimeoutError):
            effect("charge", charge)

    script.append(work)
    tasks.scripted.enqueue()
    inline.run_once()
    attempt = Attempt.objects.get()
    assert (attempt.category, messages(attempt.log_lines)) == ("effect_in_doubt", ["charging"])


def test_an_attempt_that_a_person_stopped_keeps_its_lines(db):
    tasks.echo.enqueue()
    (claim,) = inline.claim()
    claim.cancel, log = (
        "no longer needed",
        log_lines.dump([log_lines.LogLine(1, 0, "INFO", "", "hi")]),
    )
    outcomes.record([Run(claim, Host()).after_loss(describe_loss("", errors.Timeout()), 1, log)])
    attempt = Attempt.objects.get()
    assert (attempt.outcome, messages(attempt.log_lines)) == ("cancelled", ["hi"])


def test_a_dry_run_is_no_attempt(script, policy, caplog):
    letter = dead()
    policy(precheck=lambda **arguments: logger.warning("checking"))
    assert dry_run(letter.job) is None
    assert not hasattr(caplog.records[-1], "job_id")


def test_pages_and_commands_show_the_lines_until_they_are_erased(
    fail_after, script, policy, client, deadletter
):
    policy(keep_log=True)
    fail_after(lambda: [logger.info("<b>Amy</b>\n2030 forged\x1b[2J") for _ in range(101)])
    script.append(lambda: logger.info("Amy is done"))
    done, letter = tasks.scripted.enqueue().id, Job.objects.first().dead_letter
    inline.run_once()
    client.force_login(user := person("lead", "supervisors"))

    def shown():
        pages = [("deadletter", letter.pk), ("job", letter.job_id), ("job", done)]
        commands = [("show", letter.pk), ("show", letter.pk, "--attempt=1"), ("jobs", "show", done)]
        return [
            *(client.get(url(f"{name}_change", pk)).text for name, pk in pages),
            *(deadletter(*command)[1] for command in commands),
            *(str(deadletter(*command, "--json")[1]) for command in commands),
        ]

    page, _, _, printed, *_ = everywhere = shown()
    assert all("Amy" in text for text in everywhere)
    assert "&lt;b&gt;Amy" in page and "<b>Amy" not in page
    assert all("1 earlier line was not kept." in text for text in (page, printed))
    assert "INFO shop.log: <b>Amy</b>\n      2030 forged\\x1b[2J\n" in printed
    line = deadletter("show", letter.pk, "--json")[1]["last_error"]["log"][0]
    assert (line.keys(), line["number"]) == ({"number", "at", "level", "logger", "message"}, 2)
    assert "Amy" not in deadletter("export")[1]

    for job_id in letter.job_id, int(done):
        erasure.erase(job_id, user=user, reason="asked")
    assert not any("Amy" in text for text in shown())
