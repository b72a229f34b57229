"""
The console, from Python. It applies the admin's rules and writes the same audit entries.

A refusal changes nothing, and raises `PermissionDenied` or a `ValueError` that says why.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

from django.core.exceptions import PermissionDenied
from django.db.models import QuerySet
from django.utils.translation import gettext as _

from .models import DeadLetter, Replay
from .payloads import encoding
from .services import casework, dismissing, roles, visibility
from .services.edit import editing
from .services.exceptions import Refused
from .services.plans import Plan, Receipt
from .services.replay import controls, progress, starting
from .services.replay.dry_run import dry_run as _dry_run
from .services.settle import corrections, effects_in_doubt
from .services.undo import undoing
from .services.verdicts import Cause
from .store.dead_letters import replays
from .store.sets import can_be_id

__all__ = [
    "approve",
    "cancel",
    "dismiss",
    "dry_run",
    "edit",
    "pause",
    "preview",
    "reopen",
    "replay",
    "resolve",
    "resume",
    "settle",
    "status",
    "undo",
]

_Letters = QuerySet[DeadLetter] | Iterable[int]
_NOT_LETTERS = "Give a queryset of DeadLetter, or a list of their ids, such as [letter.pk]."


@dataclass(frozen=True)
class _Preview:
    ready: list[int]
    needs_choice: list[int]
    blocked: dict[int, str]
    risks: dict[str, str]
    _plan: Plan = field(repr=False)


def preview(letters: _Letters, *, user: roles.User) -> _Preview:
    """Check whether dead letters, given as a queryset or as ids, may be replayed. It only reads."""
    plan = starting.preview(_visible(letters, user), user)
    return _Preview(
        [verdict.letter for verdict in plan.ready],
        [verdict.letter for verdict in plan.needs_choice],
        {verdict.letter: str(verdict.cause) for verdict in plan.blocked},
        {task.name: task.risk for task in plan.tasks},
        plan,
    )


def dry_run(letters: _Letters, *, user: roles.User) -> dict[int, str]:
    """Do all that a replay does before the handler. Returns why some could not run, by id."""
    visible = _visible(letters, user)
    roles.require(user, roles.to_replay(bulk=visible.count() > 1))
    found = _dry_run(visible, user)
    failed = {letter: failure.reason for letter, failure in found.failures.items()}
    return failed | {verdict.letter: str(verdict.cause) for verdict in found.plan.blocked}


def replay(
    previewed: _Preview,
    *,
    user: roles.User,
    reason: str,
    force: bool = False,
    now: bool = False,
    at: datetime | None = None,
) -> int:
    """Confirm exactly what `preview` returned. Returns the id of the replay."""
    if not isinstance(previewed, _Preview):
        raise TypeError("replay() takes what console.preview(letters, user=user) has returned.")
    plan, user = previewed._plan, _person(user)
    receipt = starting.replay(
        plan.selection,
        user=user,
        reason=reason,
        force=force,
        now=now,
        at=at,
        shown=plan.chosen(force).digest,
    )
    if receipt.replay is None:
        left_out = Plan([*plan.blocked, *receipt.left_out])
        causes = "".join(f" {cause.label}." for cause in left_out.by_cause)
        raise Refused(_("There is nothing to replay.") + causes)
    return receipt.replay.pk


def dismiss(letters: _Letters, *, user: roles.User, reason: str) -> list[int]:
    """Close dead letters without running them. Returns the ids of those that it closed."""
    plan = dismissing.preview(_visible(letters, user), user)
    return _ids(dismissing.dismiss(plan.selection, user=user, reason=reason))


def resolve(letters: _Letters, *, user: roles.User, reason: str) -> list[int]:
    """Close dead letters whose work was done some other way. Returns the ids that it closed."""
    plan = dismissing.preview(_visible(letters, user), user)
    return _ids(dismissing.resolve(plan.selection, user=user, reason=reason))


def reopen(letters: _Letters, *, user: roles.User, reason: str) -> list[int]:
    """Open closed dead letters again. Returns the ids of those that it opened."""
    plan = casework.preview_reopening(_visible(letters, user), user)
    return _ids(casework.reopen(plan.selection, user=user, reason=reason))


def undo(letters: _Letters, *, user: roles.User, reason: str) -> list[int]:
    """
    Enqueue the undo tasks of dead letters' effects, and close them. Returns the ids that it closed.

    One whose task needs approval stays open until a second person has called this too.
    """
    found = undoing.preview(_visible(letters, user), user)
    receipt = undoing.undo(undoing.plan_of(found).selection, user=user, reason=reason)
    found += map(undoing.Undoing, receipt.left_out)
    causes = {each.verdict.cause for each in found}
    if not (receipt.done or Cause.AWAITS_APPROVAL in causes or causes <= {None, Cause.NOT_OPEN}):
        whys = list(dict.fromkeys(each.why for each in found if each.why))
        raise Refused(" ".join([_("Nothing was undone."), *whys[:10]]))
    return _ids(receipt)


def edit(
    letter_id: int,
    *,
    user: roles.User,
    reason: str,
    arguments: Mapping[str, Any] | None = None,
    queue: str | None = None,
    timeout: float | timedelta | None = None,
    max_attempts: int | None = None,
) -> None:
    """Change a dead job before its replay. What is left out stays as it is."""
    if (letter := _visible([letter_id], user).first()) is None:
        raise Refused(_("There is no dead letter %(id)s.") % {"id": letter_id})
    options = {"timeout": timeout, "max_attempts": max_attempts}
    given = {name: value for name, value in options.items() if value is not None}
    wanted = editing.Edit(letter.pk, letter.revision, arguments or {}, queue=queue, overrides=given)
    editing.edit(wanted, user=user, reason=reason)


def settle(
    letters: _Letters,
    effect: str,
    *,
    happened: bool,
    user: roles.User,
    reason: str,
    result: Any = None,
) -> list[int]:
    """
    Record whether an effect in doubt happened. Returns the ids of those that it settled.

    For a single dead letter it also corrects an earlier answer, or supplies a missing result.
    """
    visible = _visible(letters, user)
    text = "" if result is None else encoding.dump(result, "The result")
    if letter := corrections.letter_to_correct(visible, effect):
        corrections.correct(
            letter, effect, happened=happened, user=user, reason=reason, result=text
        )
        return [letter.pk]
    found = effects_in_doubt.preview(visible, user)
    chosen = next((doubt.plan.selection for doubt in found if doubt.name == effect), {})
    return _ids(
        effects_in_doubt.settle(
            chosen, effect, happened=happened, user=user, reason=reason, result=text
        )
    )


def status(replay_id: int, *, user: roles.User) -> dict[str, Any]:
    """Return a replay's `state`, and how many of its dead letters have each outcome."""
    roles.require(_person(user), "view_replay")
    found = progress.find(_replay_id(replay_id, user))
    roles.require(user, roles.VIEW)
    if not visibility.visible(user, Replay.objects.filter(pk=found.pk)).exists():
        text = _("%(name)s may not see replay %(id)s.")
        raise PermissionDenied(text % {"name": user.get_username(), "id": found.pk})
    return {"state": found.state, **progress.outcomes(found.pk)}


def approve(replay_id: int, *, user: roles.User, reason: str) -> None:
    """Let another person's replay start."""
    controls.apply(_replay_id(replay_id, user), "approve", user=user, reason=reason)


def pause(replay_id: int, *, user: roles.User, reason: str = "") -> None:
    """Release no more of a replay's jobs until it is resumed."""
    controls.apply(_replay_id(replay_id, user), "pause", user=user, reason=reason)


def resume(replay_id: int, *, user: roles.User, reason: str, retry_failed: bool = False) -> None:
    """Continue a stopped replay with a new canary. `retry_failed` adds those that died in it."""
    replay_id = _replay_id(replay_id, user)
    retry = controls.failed(progress.find(replay_id), user).selection if retry_failed else None
    controls.apply(replay_id, "resume", user=user, reason=reason, retry=retry)


def cancel(replay_id: int, *, user: roles.User, reason: str = "") -> None:
    """End a replay, and reopen the dead letters whose jobs it has not released."""
    controls.apply(_replay_id(replay_id, user), "cancel", user=user, reason=reason)


def _ids(receipt: Receipt) -> list[int]:
    return [verdict.letter for verdict in receipt.done]


def _person(user: Any) -> roles.User:
    if not hasattr(user, "get_username"):
        raise TypeError(
            f"`user` is a user of your project, such as request.user, and not {user!r:.50}. Its "
            "permissions apply, and the audit log names it. For a script, make a user in the "
            'group "Dead letter operators".'
        )
    return user  # type: ignore[no-any-return]


def _replay_id(given: Any, user: roles.User) -> int:
    """Return the id of a stored replay, or say what to call for a job or a dead letter."""
    _person(user)
    text = str(given).strip()
    if text.isdecimal() and can_be_id(int(text)) and Replay.objects.filter(pk=int(text)).exists():
        return int(text)
    raise Refused(
        _(
            "There is no replay %(id)s. This takes the id that console.replay() returns. To cancel "
            "a job, call django_deadletter.cancel_jobs([id], reason=...), and to close a dead "
            "letter, console.dismiss([id], user=..., reason=...)."
        )
        % {"id": text[:50]}
    )


def _visible(letters: _Letters, user: roles.User) -> QuerySet[DeadLetter]:
    roles.require(_person(user), roles.VIEW)
    if isinstance(letters, QuerySet) and letters.model is DeadLetter:
        # By their ids, so that a slice, an order or a join that repeats rows makes no difference.
        letters = letters.values_list("pk", flat=True)
    elif isinstance(letters, QuerySet | str):
        raise TypeError(_NOT_LETTERS)
    try:
        ids = {int(pk) for pk in letters}  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise TypeError(_NOT_LETTERS) from None
    return visibility.visible(user, replays.letters([*filter(can_be_id, ids)]))
