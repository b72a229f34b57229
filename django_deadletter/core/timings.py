"""Every wait that follows from the LEASE and POLL_INTERVAL settings, by name and in seconds."""

from .conf import cached_until_settings_change, config


class Timings:
    """The waits scale with the lease, so one setting makes the whole engine quicker or slower."""

    def __init__(self, lease: float, poll: float) -> None:
        # Workers

        # A worker that has sent no heartbeat for this long loses its jobs.
        self.lease = lease
        self.heartbeat = lease / 6
        # A worker is shown as late once it has missed two heartbeats.
        self.heartbeat_late = self.heartbeat * 2.5
        # How long a connection may be silent. It leaves time to reconnect within the lease.
        self.connection_timeout = lease / 3
        # How long a worker's own statement waits for a lock. It ends before that counts as silence.
        self.lock_timeout = self.connection_timeout / 5
        self.longest_reconnect_delay = lease / 10
        # PostgreSQL ends a transaction that is idle for this long, which frees its row locks.
        self.idle_transaction_timeout = max(lease, 5.0)
        # The slowest poll of a worker that is also notified of new jobs.
        self.poll_while_listening = max(poll, lease / 2)
        # A slot counts as hung once it is this much past its job's time-out.
        self.hung_slot = lease
        # A handler's connection is closed once no job has used it for this long.
        self.idle_connection = lease / 3
        # Jobs that wait for each other's connections get one more after this long.
        self.connection_deadlock = lease / 15
        # While jobs wait for connections, each child logs that this often.
        self.connection_wait_log = lease * 2

        # Maintenance. The alert detectors' intervals are in `monitoring.alerts.detectors`.

        # The supervisor replaces a maintenance process whose one service runs for this long.
        self.maintenance_timeout = max(lease, 30.0)
        # How often maintenance asks the database which services have work.
        self.idle_poll = min(poll, lease / 10)
        # How often a service runs, if it has no reason to run sooner or later.
        self.service_interval = lease / 10
        # How often a service that the idle poll wakes runs anyway.
        self.unwoken_service_interval = lease * 10
        # The longest that a key with waiting jobs goes unchecked.
        self.key_check = lease
        # A tripped breaker ends once it has had no job for this long. Its alert is raised sooner.
        self.breaker_idle = lease * 4
        # An outage ends once it has held no job and seen no failure for this long.
        self.outage_idle = lease * 120
        # How long a new reaper pauses before it trusts an ended lease. A worker's reaper also waits
        # for a whole lease after an outage: see `leases.is_steady`.
        self.reaper_grace = min(lease / 5, 1.0)
        # A reaper that imports a lost job's task for this long is taken to have hung or died.
        self.reaper_import_timeout = lease
        # How long maintenance waits for the import of a module with tasks.
        self.import_timeout = lease / 3

        # Schedules

        self.schedule_check = lease / 3
        # A schedule's row is marked as seen in running code this often.
        self.schedule_mark = lease / 4
        # A schedule that no worker has marked for this long is in no running code.
        self.schedule_unseen = lease
        # The longest wait before a named schedule's failed tick is tried again.
        self.schedule_retry = lease * 10

        # Bridges

        self.bridge_heartbeat = lease / 3
        # A message that nobody has received counts as lost after this, and is sent again.
        self.message_lost = lease * 2
        self.longest_resend_delay = lease * 60
        # How long the outbox leaves a broker alone after a failed send.
        self.broker_rest = lease / 10
        # Failed sends that are closer together than this are one outage, which is logged once.
        self.broker_outage = lease
        self.spool_check = lease / 3
        self.spool_error_rest = lease


@cached_until_settings_change
def timings() -> Timings:
    return Timings(config().LEASE, config().POLL_INTERVAL)
