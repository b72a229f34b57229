"""One run: enqueue, attend to dead letters and deal faults, then wait for calm and check."""

import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass

from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import connection
from provider import Provider

from django_deadletter.models import DeadLetter, Job, Key, Replay, Worker
from tests.support.network import Relay, pgbouncer
from tests.support.workers import Fleet, wait_until

from . import checker, people, plan, record
from .books import Books
from .crew import Crew
from .faults import DECK, Faults
from .server import Server

_BATCH_SECONDS = 0.1
_DECK_SECONDS = 15
_BACKLOG = 2000
# Jobs that are kept back, so that the last faults still find work to hit.
_RESERVE = 500
# With no change for this long, whatever is left is stuck.
_PATIENCE = 60

_SEEN = {
    "jobs, with follow-ups and members": "django_deadletter_job",
    "attempts lost with their worker": "failure WHERE cause = 'lease_ended'",
    "attempts lost with their child": "failure WHERE cause ~ '^(killed|exited)'",
    "attempts that lost the database": "failure WHERE cause = 'database_unavailable'",
    "handlers that ran on after they were reaped": """chaos.mark m JOIN failure f USING (job_id)
        WHERE number = attempt AND cause = 'lease_ended' AND ended > finished""",
    "handlers on a skewed clock": "chaos.mark WHERE abs(skew) > 60 AND ended IS NULL",
    "workers killed by a job": "chaos.mark JOIN job ON id = job_id WHERE task = 'kills_worker'",
    "effects": "chaos.done",
    "handlers that went on after an effect": "chaos.call WHERE went_on IS NOT NULL",
    "deaths with an effect in doubt": "failure WHERE category = 'effect_in_doubt'",
    "effects in threads": "chaos.done WHERE task IN ('payout', 'fee')",
    "second requests refused": "failure WHERE cause = 'second_refused'",
    "jobs stopped at a renamed effect": "failure WHERE category = 'effect_changed'",
    "jobs stopped for other arguments": "failure WHERE category = 'key_conflict'",
    "steps": "chaos.step",
    "sleeps": "seen WHERE name = 'nap'",
    "events received": "seen WHERE name = 'event' AND value <> 'expired'",
    "events repeated": "seen WHERE value = 'repeat'",
    "waits expired": "seen WHERE value = 'expired'",
    "gathers": "seen WHERE name = 'members'",
    "members replayed": "job WHERE task = 'member' AND replays > 0",
    "duplicates skipped": "job WHERE duplicate_of IS NOT NULL",
    "jobs replayed": "job WHERE replays > 0",
}
_LOGGED = {
    "workers that waited for a full disk": "The database's disk is full.",
    "workers that waited for a read-only database": "The database is read-only.",
    "failures that a provider's outage spared": "waits for an outage to end",
    "jobs handed back for either": "handed back: .*reason='database_",
}


@dataclass
class Findings:
    dealt: dict
    seen: dict
    violations: dict


class Run:
    def __init__(self, folder, *, seed, jobs, seconds, lease, pooled):
        self._folder, self._seed, self._seconds = folder, seed, seconds
        self._lease, self._pooled = lease, pooled
        self._items = plan.make(seed, jobs)
        self._books = Books()
        self._enqueued = {}
        self._dealt = Counter(dict.fromkeys(DECK, 0))
        self._is_over = threading.Event()

    def carry_out(self):
        with Server(disk_mib=64 + len(self._items) // 100) as cluster:
            _connect_to(cluster.port)
            call_command("migrate", verbosity=0)
            record.create()
            with ExitStack() as stack:
                faults = self._set_up(stack, cluster)
                self._storm(faults)
            _connect_to(cluster.port)
            dealt = faults.killed, faults.drained, faults.crashes, faults.freed
            record.load(self._enqueued, self._folder, self._books.done, *dealt)
            with connection.cursor() as cursor:
                violations = checker.violations(cursor)
                seen = {}
                for name, rows in _SEEN.items():
                    cursor.execute(f"SELECT count(*) FROM {rows}")
                    seen[name] = cursor.fetchone()[0]
            seen |= {name: self._crew.count_in_logs(text) for name, text in _LOGGED.items()}
            if mishaps := self._crew.mishaps():
                violations["no worker fails by itself"] = mishaps
            if violations:
                cluster.dump(self._folder / "database.sql")
            connection.close()
        return Findings(dict(self._dealt), seen, violations)

    def _set_up(self, stack, cluster):
        port = cluster.port
        if self._pooled:
            log = stack.enter_context((self._folder / "pgbouncer.log").open("w"))
            port = stack.enter_context(pgbouncer(port, pool_size=12, log=log))
        _connect_to(port)
        provider = stack.enter_context(Provider())
        provider.service = self._books
        relay = stack.enter_context(Relay(port))
        settings = {
            "lease": self._lease,
            "deadletter": {
                "POLL_INTERVAL": self._lease / 10,
                "SERVICES": {"notices": {"concurrency_limit": plan.SERVICE_CONCURRENCY}},
            },
            "CHAOS_PROVIDER_PORT": provider.server_port,
        }
        self._crew = Crew(Fleet(self._folder), port, relay.port, **settings)
        stack.callback(self._crew.kill)
        self._crew.tend()
        wait_until(lambda: Worker.objects.count() == len(self._crew.posts))
        return Faults(cluster, self._crew, relay, self._lease)

    def _storm(self, faults):
        user = User.objects.create_superuser("on call")
        with ThreadPoolExecutor(32) as pool:
            try:
                lasting = [pool.submit(self._tend), pool.submit(self._attend, user)]
                reserve = min(_RESERVE, len(self._items) // 4)
                total = len(self._items) - reserve
                feeding = pool.submit(self._feed, total)
                under_way = self._deal(pool, faults, feeding, total)
                feeding.result()
                while wait(under_way, _BATCH_SECONDS).not_done:
                    self._enqueue(3)
                for future in under_way:
                    future.result()
                self._enqueue(reserve)
                faults.finish_deploy()
                self._wait_for_calm(lasting)
            finally:
                self._is_over.set()
        for future in lasting:
            future.result()

    def _tend(self):
        while not self._is_over.wait(0.1):
            self._crew.tend()

    def _attend(self, user):
        dice = random.Random(self._seed)
        while not self._is_over.wait(0.5):
            people.despite_outages(people.attend, user, self._books, dice)
        connection.close()

    def _feed(self, total):
        """At an even pace, but never so far ahead that a backlog would be left to run in peace."""
        began, is_stuck = time.monotonic(), False
        size = max(1, round(total * _BATCH_SECONDS / self._seconds))
        for start in range(0, total, size):
            if self._is_over.wait(began + self._seconds * start / total - time.monotonic()):
                break
            deadline = time.monotonic() + _PATIENCE
            while not is_stuck and people.despite_outages(_has_backlog):
                is_stuck = self._is_over.wait(0.2) or time.monotonic() > deadline
            self._enqueue(min(size, total - start))
        connection.close()

    def _enqueue(self, count):
        start = len(self._enqueued)
        if items := self._items[start : start + count]:
            self._enqueued |= people.enqueue(start, items)

    def _deal(self, pool, faults, feeding, total):
        """Whole decks. They keep step with the jobs, so a slow machine gets no more of them."""
        dice, under_way = random.Random(self._seed), []
        decks = max(1, round(self._seconds / _DECK_SECONDS))
        names = [name for _ in range(decks) for name in dice.sample(DECK, len(DECK))]

        def deal(name, own_dice):
            # Its victim may be down, or in another fault's hands.
            deadline = time.monotonic() + _PATIENCE
            while not getattr(faults, name)(own_dice):
                is_enough = self._dealt[name] and feeding.done()
                if self._is_over.wait(0.3) or is_enough or time.monotonic() > deadline:
                    return
            self._dealt[name] += 1

        for place, name in enumerate(names):
            due = total * (place + dice.random()) / len(names)
            while len(self._enqueued) < due and not feeding.done():
                time.sleep(0.05)
            under_way.append(pool.submit(deal, name, random.Random(dice.random())))
        return under_way

    def _wait_for_calm(self, lasting):
        fewest, since = None, time.monotonic()
        while left := people.despite_outages(_left):
            if fewest is None or left < fewest:
                fewest, since = left, time.monotonic()
            if time.monotonic() > since + _PATIENCE or any(future.done() for future in lasting):
                return
            time.sleep(0.3)


def _has_backlog():
    return Job.objects.filter(state="queued")[_BACKLOG:].exists()


def _left():
    """One statement, so that a job on its way from one to another is not missed."""
    unfinished = [
        Job.objects.filter(finished_at=None),
        DeadLetter.objects.filter(state__in=["open", "replaying"]),
        Replay.objects.filter(finished_at=None),
        Key.objects.exclude(holders=[]),
    ]
    first, *rest = (rows.values("pk") for rows in unfinished)
    return first.union(*rest, all=True).count()


def _connect_to(port):
    connection.close()
    connection.settings_dict["PORT"] = port
