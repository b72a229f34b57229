# Alert rules for django-deadletter. docs/operate/runbook.md says what to do about each.
# Every web process reports the same numbers, so each rule takes the max of them, never the sum.
groups:
  - name: django-deadletter
    rules:
      - alert: DeadletterMetricsMissing
        expr: absent(deadletter_database_up)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Nothing serves django-deadletter's metrics, so no other rule can fire.

      - alert: DeadletterDatabaseDown
        expr: max by (job) (deadletter_database_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The jobs' database cannot be read.

      - alert: DeadletterQueueStalled
        expr: max by (job, queue) (deadletter_queue_stalled) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Queue {{ $labels.queue }} has due work that nothing moves.

      - alert: DeadletterSlotHung
        expr: >
          time() - max by (job, worker, slot) (
            deadletter_worker_last_loop_timestamp_seconds + deadletter_worker_slot_timeout_seconds
          ) > 120
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Slot {{ $labels.slot }} of {{ $labels.worker }} has stopped looping.

      - alert: DeadletterQueueSlow
        expr: >
          max by (job, queue) (deadletter_oldest_job_age_seconds{state="queued"}) > 900
          unless on (job, queue) deadletter_queue_paused_seconds > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A job has been ready in {{ $labels.queue }} for over 15 minutes.

      - alert: DeadletterScheduledJobsLate
        expr: max by (job, queue) (deadletter_scheduled_lateness_seconds) > 120
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Scheduled jobs in {{ $labels.queue }} are due and have not been queued.

      # On the gauge, which begins at 0. increase() misses the first death of each task and reason.
      - alert: DeadletterJobsDying
        expr: >
          max by (job, queue) (
            deadletter_open_dead_letters - min_over_time(deadletter_open_dead_letters[15m])
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: Queue {{ $labels.queue }} has new dead letters.

      - alert: DeadletterLeftOpen
        expr: max by (job, queue) (deadletter_oldest_open_age_seconds) > 24 * 3600
        labels: {severity: warning}
        annotations:
          summary: A dead letter of {{ $labels.queue }} has been open for over a day.

      - alert: DeadletterEffectInDoubt
        expr: max by (job, queue) (deadletter_effects_in_doubt) > 0
        labels: {severity: critical}
        annotations:
          summary: Nobody knows whether an effect of a job in {{ $labels.queue }} happened.

      - alert: DeadletterReplayWaiting
        expr: max by (job, state) (deadletter_replays{state=~"halted|awaiting_approval"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A replay is {{ $labels.state }} and waits for a person.

      - alert: DeadletterSkipsRising
        expr: >
          max by (job, queue) (delta(deadletter_jobs{state="skipped"}[1h]))
          > 10 + 3 * max by (job, queue) (delta(deadletter_jobs{state="skipped"}[1h] offset 1h))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Queue {{ $labels.queue }} skips over three times as many jobs as an hour ago.

      - alert: DeadletterJobsReaped
        expr: max by (job, queue) (increase(deadletter_reaped_jobs_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A worker was lost while it held jobs of {{ $labels.queue }}.

      - alert: DeadletterOrderingKeyStopped
        expr: max by (job, queue) (deadletter_stopped_ordering_keys) > 0
        labels: {severity: warning}
        annotations:
          summary: Jobs in {{ $labels.queue }} wait behind a dead job with their ordering key.

      - alert: DeadletterWaitingForPerson
        expr: max by (job, queue) (deadletter_waiting_for_person) > 0
        labels: {severity: warning}
        annotations:
          summary: Jobs in {{ $labels.queue }} wait for a member or an undo job that is dead.

      - alert: DeadletterBreakerTripped
        expr: >
          max by (job, task, service) (
            deadletter_tripped_breakers or deadletter_service_outage_seconds
          ) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A breaker of {{ $labels.task }}{{ $labels.service }} holds its jobs back.

      - alert: DeadletterPausedTooLong
        expr: >
          max by (job, queue, task, service) (
            deadletter_queue_paused_seconds or deadletter_task_paused_seconds
            or deadletter_service_paused_seconds
          ) > 3600
        labels: {severity: warning}
        annotations:
          summary: The pause of {{ $labels.queue }}{{ $labels.task }}{{ $labels.service }} has lasted over an hour.
