"""Each rule is broken by a doctored record."""

import random

import pytest
from django.db import connection
from provider import Provider

from django_deadletter.maintenance.waker import Waker
from django_deadletter.models import DeadLetter, Job
from django_deadletter.services.replay import driver
from django_deadletter.store import waiting
from tests.support import inline
from tests.support.letters import person

from . import checker, people, record
from .books import Books
from .plan import MEMBERS, RATE, Item

pytestmark = pytest.mark.postgres

ITEMS = [
    Item("plain", 1, 1),
    Item("plain", 2, 2, "flaky"),
    Item("plain", 3, 3, "broken"),
    Item("atomic", 4, 4),
    Item("mail", 5, 5, "answer_lost"),
    *[Item("charge", 6, 6)] * 2,
    Item("booking", 7, 7, "second_refused"),
    Item("transfer", 8, 8, "flaky"),
    *[Item("bill", 9, amount) for amount in (100, 500)],
    *[Item("ordered", ref, 10) for ref in (10, 11)],
    *[Item("limited", ref, 20) for ref in (20, 21, 22)],
    # With a key each, so that none has to wait.
    *[Item("rated", ref, ref) for ref in range(30, 31 + RATE)],
    Item("stepper", 40, 40, "flaky"),
    Item("sleeper", 41, 41),
    Item("waiter", 42, 42),
    *[Item("sender", ref, 42) for ref in (43, 44)],
    # Nobody sends its event.
    Item("waiter", 45, 45, "impatient"),
    Item("gatherer", 46, len(MEMBERS)),
]


def of(*refs):
    return f"(SELECT job_id FROM chaos.plan WHERE ref = ANY(ARRAY{list(refs)}))"


def at_once(*refs):
    return f"UPDATE chaos.mark SET began = 1, ended = 2 WHERE job_id IN {of(*refs)}"


def blame(ref, changes):
    return f"UPDATE django_deadletter_attempt SET {changes} WHERE job_id IN {of(ref)}"


JOB = "django_deadletter_job"
REAPED = blame(2, "reason = 'lease_ended', worker = 'w'")
DOCTORED = {
    "no job lost": [
        f"DELETE FROM {JOB} WHERE id IN {of(1)}",
        "DELETE FROM chaos.plan WHERE ref = 1",
    ],
    "nothing stuck": [
        f"UPDATE {JOB} SET state = 'queued', finished_at = NULL WHERE id IN {of(1)}",
        "UPDATE django_deadletter_deadletter SET state = 'replaying'",
        "UPDATE django_deadletter_replay SET finished_at = NULL",
        "UPDATE django_deadletter_key SET holders = '[1]'",
        "UPDATE django_deadletter_effect SET state = 'started'",
    ],
    "every job ends as planned": [
        f"UPDATE {JOB} SET state = 'cancelled' WHERE id IN {of(1)}",
        f"UPDATE {JOB} SET state = 'succeeded' WHERE id IN {of(6)}",
        f"UPDATE {JOB} SET state = 'skipped' WHERE id IN {of(6)}",
        "UPDATE django_deadletter_deadletter SET state = 'dismissed'",
    ],
    "a success is the last attempt's own": [
        f"UPDATE {JOB} SET result = '[2, 1]' WHERE id IN {of(2)}",
        f"UPDATE {JOB} SET result = '[2, 1]' WHERE id IN {of(1)}",
        f"DELETE FROM chaos.mark WHERE ended IS NOT NULL AND job_id IN {of(1)}",
    ],
    "every other attempt is in the history": [
        f"DELETE FROM django_deadletter_attempt WHERE job_id IN {of(2)}",
        blame(2, "number = 2"),
    ],
    "every effect once": [
        "INSERT INTO chaos.done VALUES ('mail', 5)",
        "DELETE FROM chaos.done WHERE ref = 6",
        "INSERT INTO chaos.done VALUES ('mail', 99)",
        "INSERT INTO chaos.done VALUES ('booking', 7)",
        "INSERT INTO chaos.done VALUES ('transfer', 8)",
        "UPDATE chaos.plan SET task = 'payout' WHERE ref = 1",
    ],
    "a start is durable before its call": [
        "DELETE FROM chaos.entry WHERE state = 'started'",
        "UPDATE chaos.entry SET is_durable = false",
        "UPDATE chaos.entry SET at = at + 60",
    ],
    "done is committed before the handler goes on": [
        "DELETE FROM chaos.entry WHERE state = 'done'",
        "UPDATE chaos.entry SET at = at + 60",
    ],
    "no success for another amount": [
        "UPDATE chaos.done SET amount = 500",
        f"UPDATE {JOB} SET state = 'skipped' WHERE state = 'dead'",
    ],
    "no job stopped without a change": [
        blame(2, "category = 'effect_changed'"),
        blame(8, "category = 'effect_changed'"),
        "UPDATE chaos.plan SET key = 100 WHERE task = 'bill'",
    ],
    "every atomic write once": [
        "INSERT INTO chaos.write VALUES (4)",
        "DELETE FROM chaos.write",
        f"DELETE FROM {JOB} WHERE task LIKE '%follow_up'",
        f"UPDATE {JOB} SET state = 'dead' WHERE id IN {of(4)}",
    ],
    "no step twice": [
        f"INSERT INTO chaos.step SELECT * FROM chaos.step WHERE job_id IN {of(40)}",
        f"DELETE FROM chaos.step WHERE name = 'after' AND job_id IN {of(40)}",
        f"INSERT INTO chaos.step SELECT id, 'after' FROM {JOB} WHERE payload ~ 'hopeless'",
    ],
    "every run gets the same from a step or a wait": [
        f"UPDATE chaos.step SET value = 'another' WHERE job_id IN {of(40)}",
        f"INSERT INTO chaos.seen SELECT job_id, 'event', '43' FROM {of(45)} AS expired",
    ],
    "no lost wake-up": [
        *(f"DELETE FROM chaos.seen WHERE name = '{name}'" for name in ("nap", "event", "members")),
        "UPDATE chaos.seen SET value = 'expired' WHERE name = 'event'",
        """UPDATE chaos.plan SET key = 42 WHERE ref = 45;
            UPDATE chaos.seen SET at = 0 WHERE name = 'send'""",
    ],
    "no wait ends before its time": [
        f"UPDATE chaos.seen SET at = at - 60 WHERE job_id IN {of(ref)}" for ref in (41, 45)
    ],
    "the first event wins": [
        "UPDATE chaos.step SET value = 'first' WHERE name = 'send'",
        "UPDATE chaos.step SET value = 'repeat' WHERE name = 'send'",
        f"UPDATE chaos.seen SET value = '44' WHERE job_id IN {of(42)}",
    ],
    "no parent goes on early": [
        f"UPDATE {JOB} SET finished_at = now() + '1 h' WHERE parent IN {of(46)}",
        "UPDATE django_deadletter_deadletter SET state_changed_at = now() + '1 h'",
        f"UPDATE {JOB} SET state = 'queued', finished_at = NULL WHERE payload ~ 'hopeless'",
        "UPDATE chaos.seen SET value = '8 0 0' WHERE name = 'members'",
    ],
    "no parent gathers or goes on twice": [
        f"UPDATE {JOB} SET parent = {of(46)} WHERE task LIKE '%member'",
        f"INSERT INTO chaos.step SELECT * FROM chaos.step WHERE job_id IN {of(46)}",
    ],
    "no order broken": [at_once(11), at_once(10, 11)],
    "no concurrency limit broken": [
        at_once(20, 21, 22),
        at_once(2),
        f"""UPDATE {JOB} SET task = 'tests.chaos.tasks.notice' WHERE task LIKE '%rated';
            {at_once(*range(30, 40))}""",
    ],
    "no rate limit broken": [
        f"""UPDATE chaos.plan SET key = 30 WHERE task = 'rated';
            UPDATE {JOB} SET attempted_at = to_timestamp(0.5); {at_once(*range(30, 40))}"""
    ],
    "reaped only after its lease": [
        f"{REAPED}; INSERT INTO chaos.beat VALUES ('w', now() + '1 h', now())"
    ],
    "no innocent job charged": [
        blame(2, "reason = 'exited with code 66'"),
        blame(2, "reason = 'killed by SIGKILL'"),
        blame(2, "reason = 'timed_out'"),
        blame(2, "reason = 'deadlock'"),
        blame(2, "reason = 'database_full'"),
        blame(5, "reason = 'effect ''mail'' in doubt'"),
        "UPDATE django_deadletter_attempt SET reason = 'lease_ended', finished_at = now()",
    ],
    "no innocent job dead": [
        blame(2, "outcome = 'dead'"),
        blame(3, "reason = 'lease_ended'"),
        "UPDATE chaos.plan SET flaw = '' WHERE ref = 3",
    ],
    "no job dies during an outage": [
        f"""UPDATE django_deadletter_attempt SET reason = 'down';
            {blame(2, "outcome = 'dead', finished_at = now() + '1 min'")}"""
    ],
    "an audit entry for every replay": [
        f"DELETE FROM django_deadletter_auditsubject WHERE job_id IN {of(3)}",
        "UPDATE django_deadletter_auditevent SET reason = ''",
        f"UPDATE {JOB} SET replays = 2 WHERE id IN {of(3)}",
    ],
    "the counters agree with the rows": [
        'INSERT INTO django_deadletter_tally (counts) VALUES (\'[["reaped", "default", 1]]\')',
        "DELETE FROM django_deadletter_tally WHERE counts LIKE '%dead_letters%'",
    ],
}


@pytest.fixture
def honest_record(check, settings, tmp_path):
    books, user = Books(), person(group="supervisors")
    with Provider() as provider:
        provider.service = books
        settings.CHAOS_FOLDER, settings.CHAOS_PROVIDER_PORT = tmp_path, provider.server_port
        enqueued = people.enqueue(0, ITEMS)
        inline.drain()
        letters = DeadLetter.objects.filter(state__in=["open", "replaying"])
        while letters.exists() or Job.objects.filter(finished_at=None).exists():
            people.attend(user, books, random.Random(0))
            inline.drain()
            driver.drive(), Waker().run(), waiting.check_parents()
    record.load(enqueued, tmp_path, books.done)


def test_an_honest_record_breaks_no_rule_and_a_doctored_one_breaks_each(honest_record, check):
    assert check() == set()
    assert DOCTORED.keys() == checker.RULES.keys()
    with connection.cursor() as cursor:
        for rule, doctorings in DOCTORED.items():
            for doctoring in doctorings:
                cursor.execute(f"SAVEPOINT honest; {doctoring}")
                assert checker.violations(cursor, [rule]), doctoring
                cursor.execute("ROLLBACK TO honest")
