"""An atomic job: its handler's writes and its own success commit together, or not at all."""

from collections.abc import Callable
from contextlib import ExitStack

from django.db import DEFAULT_DB_ALIAS, transaction

from ..core.records import Claim, Outcome
from ..errors import ClaimLost
from ..store import db, outcomes
from ..store.connections.baseline import in_usual_scope


def run_atomically(
    claim: Claim, handler: Callable[[], Outcome], committed: Callable[[], None]
) -> None:
    """
    Run the handler and record its outcome in one transaction.

    `committed` is called before the project's own on_commit hooks, because those may raise.
    """
    alias = db.connection().alias
    with ExitStack() as stack:
        # On PostgreSQL the handler keeps the isolation level that the project chose.
        is_sqlite = db.dialect() is db.SQLITE
        stack.enter_context(db.transaction() if is_sqlite else transaction.atomic(alias))
        transaction.on_commit(committed, alias)
        if alias != DEFAULT_DB_ALIAS:
            # It commits first, so a crash between the two repeats its writes and loses none.
            stack.enter_context(transaction.atomic(DEFAULT_DB_ALIAS))
        outcome = handler()
        with in_usual_scope(db.connection()):
            if not outcomes.record_success(claim, outcome):
                raise ClaimLost(f"Job {outcome.id} now belongs to another worker.")
    committed()  # Inside a test's transaction, no on_commit hook has run yet.
