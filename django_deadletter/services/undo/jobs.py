"""Making the job that undoes an effect, from the effect's result."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from django.utils.translation import gettext as _

from ...backend import DeadLetterBackend
from ...client import new_jobs
from ...core.compat import Task
from ...core.records import Enqueuer
from ...errors import UnknownTask
from ...models import Effect, Job
from ...payloads import encoding, encryption
from ...payloads.arguments import Arguments
from ...payloads.redaction import Redactor, storage
from ...policy import guessable, keys
from ...policy.definitions import Definition, define, words_of
from ...policy.names import find_task
from ...store import jobs
from .. import redacted
from ..verdicts import Cause


class CannotUndo(Exception):
    """An effect's undo job cannot be made. The message has no secret in it."""

    def __init__(self, cause: Cause, effect: Effect, problem: str = "") -> None:
        named = _("Effect %(name)r") % {"name": effect.name}
        super().__init__(f"{named}: {problem}" if problem else named)
        self.cause = cause


@dataclass(frozen=True)
class UndoJob:
    """A job that is checked, and not yet stored."""

    effect: Effect
    task: "Task[Any, Any]"
    row: jobs.NewJob

    def insert(self, dead_job: int) -> int:
        task, by = self.task, Enqueuer(parent=dead_job)
        [stored] = jobs.insert([self.row], task, define(task), task.backend, None, by)
        return stored.id


class UndoJobMaker:
    """Makes the undo jobs of one dead job. They inherit its secrets and its metadata."""

    def __init__(self, job: Job, journal: Sequence[Effect]) -> None:
        self._metadata = job.metadata
        # An earlier job with the same key may have performed some of the effects.
        earlier = Job.objects.filter(pk__in={entry.job_id for entry in journal} - {job.pk})
        known = [redacted.opened(each)[1] for each in (job, *earlier)]
        for entry in journal:
            with suppress(UnknownTask):
                known.append(Redactor(storage.named_secrets([encoding.load(entry.result)])))
        self._redactor = Redactor.joined(known)
        self._declared = [value for _name, value in self._redactor.declared]

    def make(self, effect: Effect) -> UndoJob:
        """Return an effect's undo job, or raise `CannotUndo`."""
        if not effect.result:
            raise CannotUndo(Cause.RESULT_MISSING, effect)
        try:
            result = encoding.load(effect.result)
        except UnknownTask:
            raise CannotUndo(Cause.RESULT_MISSING, effect, _("it cannot be decrypted")) from None
        try:
            task = find_task(effect.undo or "")
        except UnknownTask:
            raise CannotUndo(Cause.UNDO_TASK_GONE, effect, effect.undo or "") from None
        try:
            if not isinstance(backend := task.get_backend(), DeadLetterBackend):
                raise TypeError(_("its backend is not a DeadLetterBackend"))
            backend.validate_task(task)
            row = self._row(define(task), result, encryption.is_encrypted(effect.result))
        except Exception as error:  # Validators and the functions of keys are the project's code.
            problem = self._redactor.text(f"{effect.undo}: {words_of(error)}", 500)
            raise CannotUndo(Cause.UNDO_DOES_NOT_FIT, effect, problem) from None
        return UndoJob(effect, task, row)

    def _row(self, definition: Definition, result: Any, has_secret: bool) -> jobs.NewJob:
        policy = definition.policy
        arguments = Arguments.of_call([result], {}, definition.positional_names).inheriting(
            Redactor(storage.searchable(self._declared)),
            Redactor(storage.searchable(self._redactor.recognised)),
        )
        if has_secret and not arguments.dump(policy.secret_args)[1]:
            # The job whose secret it repeats has ended, so nothing tells which part that is.
            arguments.secret = arguments.by_name()
        row = jobs.NewJob(*arguments.dump(policy.secret_args), self._metadata)
        definition.check(arguments)
        # Under a `unique_key`, one effect's result would replace another's.
        rules = keys.rules_of(policy, keys.WITHOUT_UNIQUE)
        named = definition.with_defaults(arguments)
        for option, rule in rules.items():
            inherited = [value for value in self._declared if str(value) not in str(rule)]
            if guessable.is_in_text(keys.compute(rule, named) or "", inherited):
                raise ValueError(f"The option `{option}` {guessable.PROBLEM}")
        new_jobs.add_keys(row, definition, arguments, rules)
        return row
