"""Letting other threads use the journal of a job that exists only in a test's transaction."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from django.db import connections

from ..client.context import EffectCall, GatherCall, StepCall, WaitCall
from ..core.records import Claim
from ..execution.journal import Journal
from ..policy.definitions import Definition
from ..store import db


class SharedConnectionJournal(Journal):
    """A journal whose entries take turns on the test's connection, whichever thread calls them."""

    def __init__(self, get_claim: Callable[[], Claim], definition: Definition) -> None:
        super().__init__(get_claim, definition)
        self._connection = db.connection()
        self._is_in_test_transaction = self._connection.in_atomic_block
        self._turn = threading.RLock()

    def run_effect(self, call: EffectCall) -> Any:
        if not self._is_in_test_transaction:
            return super().run_effect(call)
        reconcile = call.reconcile and self._without_turn(call.reconcile)
        call = replace(call, fn=self._without_turn(call.fn), reconcile=reconcile)
        with self._on_shared_connection():
            return super().run_effect(call)

    def run_step(self, call: StepCall) -> Any:
        with self._on_shared_connection():
            return super().run_step(call)

    def wait(self, call: WaitCall) -> Any:
        with self._on_shared_connection():
            return super().wait(call)

    def gather(self, call: GatherCall) -> tuple[int, dict[str, int]]:
        with self._on_shared_connection():
            return super().gather(call)

    @contextmanager
    def _on_shared_connection(self) -> Iterator[None]:
        if not self._is_in_test_transaction:
            yield
            return
        shared, own = self._connection, db.connection()
        with self._turn:
            shared.inc_thread_sharing()
            connections[shared.alias] = shared
            try:
                yield
            finally:
                connections[shared.alias] = own
                shared.dec_thread_sharing()

    def _without_turn(self, fn: Callable[[str], Any]) -> Callable[[str], Any]:
        def call(key: str) -> Any:
            self._turn.release()
            try:
                return fn(key)
            finally:
                self._turn.acquire()

        return call
