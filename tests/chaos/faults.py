"""The faults. Each returns whether it was really dealt, and several may be under way at once."""

import os
import signal
import threading
import time
from contextlib import suppress

import psycopg

from tests.support.disks import can_make_disks
from tests.support.workers import wait_until

DECK = [
    *["kill_child"] * 3,
    "kill_worker",
    "freeze_worker",
    "restart_postgres",
    "drop_connections",
    "lose_commit_answer",
    "cut_off_worker",
    "skew_clock",
    "fail_over",
    *["fill_disk"] * can_make_disks(),
]
_NO_ROOM = "No space left on device"


def _signal(pids, number):
    """Returns how many got it."""
    count = 0
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)
            count += 1
    return count


class Faults:
    def __init__(self, cluster, crew, relay, lease):
        self._cluster, self._crew, self._relay, self._lease = cluster, crew, relay, lease
        # Only one fault at a time has the server itself.
        self._restarting = threading.Lock()
        # For each child that was killed: its supervisor, and the times just before and after.
        self.killed = []
        # For each worker that was asked to stop: its supervisor, and when.
        self.drained = []
        # For each immediate stop of PostgreSQL: the times just before and after.
        self.crashes = []
        # From when to when a full disk was being given room again.
        self.freed = []

    def kill_child(self, dice):
        with self._crew.taking(self._at_work(dice)) as post:
            # After the supervisor comes its fork server.
            if not post or not (children := (tree := post.worker.tree())[2:]):
                return False
            began = time.time()
            dealt = _signal([dice.choice(children)], signal.SIGKILL)
            self.killed.append((tree[0], began, time.time()))
            return dealt

    def kill_worker(self, dice):
        """All its processes, or the supervisor alone."""
        with self._crew.taking(self._at_work(dice)) as post:
            return post and _signal(post.worker.tree()[: dice.choice([1, None])], signal.SIGKILL)

    def freeze_worker(self, dice):
        """All its processes, or the supervisor alone, whose children then go on."""
        with self._crew.taking(self._at_work(dice)) as post:
            if not post:
                return False
            worker = post.worker
            pids = worker.tree()[: dice.choice([1, None, None])]
            try:
                self._stop_in_a_job(pids)
                return self._outlast_lease(worker, dice)
            finally:
                _signal(reversed(pids), signal.SIGCONT)

    def cut_off_worker(self, dice):
        """From the database, while it runs on."""
        with self._crew.taking(self._at_work(dice, self._crew.posts[-1:])) as post:
            if not post:
                return False
            try:
                self._relay.cut_off()
                return self._outlast_lease(post.worker, dice)
            finally:
                self._relay.refusing = False

    def lose_commit_answer(self, dice):
        before, self._relay.lose_commit_after = self._relay.lost_commits, b"BEGIN"
        return self._soon(lambda: self._relay.lost_commits > before)

    def restart_postgres(self, dice):
        with self._restarting:
            self._crash()
            time.sleep(dice.choice([0, 0, self._lease / 2]))
            self._cluster.start()
        return True

    def fail_over(self, dice):
        """The address moves to the replica before its promotion, so it is read-only at first."""
        cluster = self._cluster
        with self._restarting, cluster.replica() as replica:
            self._wait_until_synchronous()
            time.sleep(self._lease / 4)
            self._crash()
            cluster.move_address_to(replica)
            was_refused = self._soon(lambda: cluster.count_in_log("in a read-only transaction"))
            time.sleep(dice.choice([0, self._lease / 2, self._lease * 1.2]))
            cluster.promote()
        return was_refused

    def fill_disk(self, dice):
        cluster = self._cluster
        with self._restarting:
            before = cluster.count_in_log(_NO_ROOM)
            cluster.disk.fill()
            try:
                was_refused = self._soon(lambda: cluster.count_in_log(_NO_ROOM) > before)
                time.sleep(dice.choice([self._lease / 2, self._lease * 1.2]))
            finally:
                began = time.time()
                cluster.disk.free()
                self.freed.append((began, time.time()))
        return was_refused

    def drop_connections(self, dice):
        ended = self._ask(
            """SELECT pg_terminate_backend(pid) FROM pg_stat_activity
               WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()
               AND (state <> 'idle' OR mod(pid, 2) = %s)""",
            dice.randrange(2),
        )
        return any(ended or ())

    def skew_clock(self, dice):
        """By a deploy: the worker drains, and its successor's clock is off."""
        with self._crew.taking(self._at_work(dice)) as post:
            if not post:
                return False
            post.skew_minutes = dice.choice([-600, -7, 7, 600])
            return self._replace_worker(post)

    def finish_deploy(self):
        """Until now, one worker has had the old release and the others the new one."""
        for post in self._crew.posts:
            if post.has_old_release:
                post.has_old_release = False
                self._soon(lambda post=post: self._has_lease(post.worker))
                self._replace_worker(post)

    def _crash(self):
        began = time.time()
        self._cluster.stop("immediate")
        self.crashes.append((began, time.time()))

    def _wait_until_synchronous(self):
        """Until every commit waits for the replica, and that has all the earlier ones."""

        def is_synchronous():
            self._ask("ALTER SYSTEM SET synchronous_standby_names = '*'")
            self._ask("SELECT pg_reload_conf()")
            return self._ask("SELECT sync_state FROM pg_stat_replication") == ["sync"]

        wait_until(is_synchronous)
        (written,) = wait_until(lambda: self._ask("SELECT pg_current_wal_flush_lsn()::text"))
        caught_up = "SELECT 1 FROM pg_stat_replication WHERE flush_lsn >= %s::pg_lsn"
        wait_until(lambda: self._ask(caught_up, written))

    def _replace_worker(self, post):
        old = post.worker
        self.drained.append((old.process.pid, time.time()))
        old.process.terminate()
        return self._soon(lambda: post.worker is not old and self._has_lease(post.worker))

    def _at_work(self, dice, posts=None):
        """The posts whose workers are up, and first those that hold jobs."""
        posts = dice.sample(posts := posts or self._crew.posts, len(posts))
        holding = self._ask("SELECT worker FROM django_deadletter_job WHERE state = 'running'")
        pids = {int(name.split(":")[1]) for name in holding or ()}
        up = [p for p in posts if p.worker.process.poll() is None and self._has_lease(p.worker)]
        return sorted(up, key=lambda post: post.worker.process.pid not in pids)

    def _stop_in_a_job(self, pids):
        """If a few tries will do it, in one whose late write would do harm."""
        for _ in range(20):
            _signal(pids, signal.SIGCONT)
            time.sleep(0.03)
            _signal(pids, signal.SIGSTOP)
            if self._ask(
                """SELECT id FROM django_deadletter_job WHERE state = 'running'
                   AND split_part(worker, ':', 2) = %s AND task ~ 'atomic|charge|mail|parcel'""",
                str(pids[0]),
            ):
                return

    def _has_lease(self, worker):
        return bool(self._lease_left(worker))

    def _lease_left(self, worker):
        """An empty list once it has been reaped, and None while the database is down."""
        return self._ask(
            """SELECT lease - date_part('epoch', now() - heartbeat_at)
               FROM django_deadletter_worker WHERE split_part(name, ':', 2) = %s""",
            str(worker.process.pid),
        )

    def _outlast_lease(self, worker, dice):
        """Usually until it has been reaped, but sometimes so that it races with the reaper."""
        races = dice.random() < 0.3

        def is_over():
            left = self._lease_left(worker)
            return left == [] or (races and left and left[0] < 0)

        is_past = self._soon(is_over)
        time.sleep(0 if races else dice.uniform(0, 0.5))
        return is_past and worker.process.poll() is None

    def _soon(self, condition):
        deadline = time.monotonic() + 5 * self._lease
        while not (is_true := condition()) and time.monotonic() < deadline:
            time.sleep(0.2)
        return is_true

    def _ask(self, statement, *params):
        with suppress(psycopg.OperationalError), self._cluster.connect() as db:
            cursor = db.execute(statement, params)
            return [value for (value,) in cursor] if cursor.description else []
        return None
