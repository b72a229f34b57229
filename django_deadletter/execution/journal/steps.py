"""Steps: a function's writes and the record of them commit together, or not at all."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from django.db import DEFAULT_DB_ALIAS, Error, transaction

from ...client.context import StepCall
from ...client.steps import dump_result
from ...models import Effect
from ...store import db, entries
from ...store.connections import shared
from ...store.connections.baseline import in_usual_scope
from ...store.entries import Deadline
from .entries import Entries, Kind, State


class _ReadFirst(Exception):
    """Rolls a step back, because the journal was not as it had been assumed to be."""


class Steps(Entries):
    def run_step(self, call: StepCall) -> Any:
        """Return the step's stored result, or run it."""
        with self._meeting(Kind.STEP, call) as (name, digests):
            while True:
                is_unread, found = self._skips_reading(), self._find(digests)
                self._check_found(found, Kind.STEP)
                if found and found.state == State.DONE:
                    return self._value(found, found.result, found.note)
                entry = found or self._new_entry(Kind.STEP, name, digests)

                def work(entry: Effect = entry) -> None:
                    entry.result = self.protect(dump_result(call.fn()))
                    entry.state = State.DONE

                may_begin = self._may_begin(entry, call, is_unread)
                if may_begin and self._commit(entry, work, digests, is_unread):
                    return self._value(entry, entry.result, "")
                self._read()

    def _refuse_misuse(self, kind: Kind) -> None:
        super()._refuse_misuse(kind)
        if kind in (Kind.STEP, Kind.GATHER) and db.connection().alias != DEFAULT_DB_ALIAS:
            problem = (
                f"A {kind} cannot commit together with your writes, because a router keeps the "
                "jobs in another database."
            )
            raise self.stop(RuntimeError(problem))

    @staticmethod
    def _new_entry(kind: Kind, name: str, digests: list[str]) -> Effect:
        blank = {"named_by": "", "result": "", "note": "", "refusal": "", "accepts_dead": False}
        return Effect(
            kind=kind, state=State.NOT_PERFORMED, name=name, name_digest=digests[0], **blank
        )

    def _add(self, entry: Effect, deadline: Deadline, is_unread: bool) -> bool:
        """Commit a new entry by itself. Return False if the journal has to be read first."""
        add = partial(entries.add, self._get_claim(), entry, deadline, self.key_use(), is_unread)
        if is_added := shared.patiently(shared.borrow()(add)):
            self._needs_key_use = False
        return is_added

    def _commit(
        self,
        entry: Effect,
        work: Callable[[], None],
        digests: list[str],
        is_unread: bool,
        deadline: Deadline = Deadline(),  # noqa: B008
    ) -> bool:
        """Do the work and write its entry in one transaction. Return False as `_add` does."""
        claim, key_use, stored = self._get_claim(), self.key_use(), entry.pk
        is_nested = db.in_transaction()
        try:
            with _transaction():
                work()
                self._check_awaited()
                with in_usual_scope(db.connection()):
                    if stored:
                        is_written = entries.complete(claim, entry, deadline, key_use)
                    else:
                        is_written = entries.add(claim, entry, deadline, key_use, is_unread)
                    if not is_written:
                        raise _ReadFirst
        except _ReadFirst:
            return False
        except Exception as error:
            self._refused.update(digests)
            self._note_failure(entry, stored, error, is_nested)
            raise
        # The transaction around a nested step may yet be rolled back.
        self._needs_key_use = self._needs_key_use and is_nested
        return True

    def _note_failure(
        self, entry: Effect, stored: int | None, error: Exception, is_nested: bool
    ) -> None:
        """Store that a step has failed, so that what the handler does instead can be marked."""
        entry.pk, entry.state, entry.result = stored, State.NOT_PERFORMED, ""
        if is_nested or db.is_outage(error):
            return
        with suppress(Error):
            # One that is there after all has committed, and only an `on_commit` hook has raised.
            if stored or self._add(entry, Deadline(), self._is_unread):
                self._fallbacks.add(error, entry)
            self._read()


@contextmanager
def _transaction() -> Iterator[None]:
    # On PostgreSQL the function keeps the isolation level that the project chose.
    with db.transaction() if db.dialect() is db.SQLITE else transaction.atomic():
        yield
