"""The doctor, which finds problems in the code and the history, and writes nothing."""

from django.db import Error

from . import code, database, history, repeated_work, schedules, stored_jobs
from .context import SAMPLE, Context, Finding

__all__ = ["SAMPLE", "Context", "Finding", "examine"]

# Each takes the context and yields findings. Those that need no database come first.
_CHECKS = (
    code.broken_modules,
    code.short_windows,
    code.long_timeouts,
    code.closed_metrics,
    repeated_work.unguarded_side_effects,
    repeated_work.effects_without_keys,
    repeated_work.repeated_enqueues,
    repeated_work.work_before_waits,
    repeated_work.changed_keys,
    repeated_work.renamed_tasks,
    history.tight_timeouts,
    history.skipping_keys,
    history.unserved_queues,
    history.unowned_letters,
    stored_jobs.incompatible_jobs,
    database.atomic_across_databases,
    database.steps_across_databases,
    schedules.broken_schedules,
    database.sqlite_options,
    database.bloat,
    database.long_transactions,
)


def examine(context: Context) -> list[Finding]:
    """Return all findings, errors first. Without a database, those about the code remain."""
    findings: list[Finding] = []
    try:
        for check in _CHECKS:
            findings += check(context)
    except Error as error:
        findings.append(database.unreadable(error))
    return sorted(findings, key=lambda finding: (finding.level, finding.code, finding.subject))
