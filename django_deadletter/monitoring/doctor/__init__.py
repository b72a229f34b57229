"""The doctor reads the code and the history, and writes nothing."""

from django.db import Error

from . import code, database, history, repeats, stored
from .context import SAMPLE, Finding, Visit

__all__ = ["SAMPLE", "Finding", "Visit", "examine"]

# Those that need no database come first.
_EXAMINATIONS = (
    code.broken_modules,
    code.short_windows,
    code.long_timeouts,
    code.closed_metrics,
    repeats.unguarded_side_effects,
    repeats.effects_without_keys,
    repeats.repeated_enqueues,
    repeats.changed_keys,
    repeats.renamed_tasks,
    history.tight_timeouts,
    history.skipping_keys,
    history.unserved_queues,
    history.unowned_letters,
    stored.misfits,
    database.sqlite_options,
    database.bloat,
    database.long_transactions,
)


def examine(visit: Visit) -> list[Finding]:
    """Errors first. Without a database, it still says what the code alone shows."""
    findings: list[Finding] = []
    try:
        for examination in _EXAMINATIONS:
            findings += examination(visit)
    except Error as error:
        findings.append(database.unreadable(error))
    return sorted(findings, key=lambda finding: (finding.level, finding.code, finding.subject))
