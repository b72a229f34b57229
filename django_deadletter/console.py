"""
The console, from Python. It applies the admin's rules and writes the same audit entries.

A refusal changes nothing, and raises `PermissionDenied` or a `ValueError` that says why.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from django.db.models import QuerySet
from django.utils.translation import gettext as _

from .models import DeadLetter
from .replay import progress, roles, service, steering
from .replay.plans import Plan
from .store import replays

__all__ = ["approve", "cancel", "dismiss", "pause", "preview", "replay", "resume", "status"]

_Letters = QuerySet[DeadLetter] | Iterable[int]


@dataclass(frozen=True)
class _Preview:
    ready: list[int]
    needs_choice: list[int]
    blocked: dict[int, str]
    risks: dict[str, str]
    _plan: Plan = field(repr=False)


def preview(letters: _Letters, *, user: roles.User) -> _Preview:
    """Judge dead letters, given as a queryset or as ids. It only reads."""
    plan = service.preview_replay(_visible(letters, user), user)
    return _Preview(
        [verdict.letter for verdict in plan.ready],
        [verdict.letter for verdict in plan.needs_choice],
        {verdict.letter: str(verdict.cause) for verdict in plan.blocked},
        {task.name: task.risk for task in plan.tasks},
        plan,
    )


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
    plan = previewed._plan
    receipt = service.replay(
        plan.selection,
        user=user,
        reason=reason,
        force=force,
        now=now,
        at=at,
        shown=plan.chosen(force).digest,
    )
    if receipt.replay is None:
        causes = "".join(f" {cause.label}." for cause in Plan(receipt.left_out).by_cause)
        raise service.Refused(_("There is nothing to replay.") + causes)
    return receipt.replay.pk


def dismiss(letters: _Letters, *, user: roles.User, reason: str) -> list[int]:
    """Close dead letters without running them. Returns the ids of those that it closed."""
    plan = service.preview_dismissal(_visible(letters, user), user)
    return [v.letter for v in service.dismiss(plan.selection, user=user, reason=reason).done]


def status(replay_id: int, *, user: roles.User) -> dict[str, Any]:
    """Its `state`, and how many of its dead letters have each outcome."""
    roles.require(user, "view_replay")
    found = progress.find(replay_id)
    roles.require(user, roles.VIEW, found.items.values_list("letter", flat=True))
    return {"state": found.state, **progress.outcomes(found.pk)}


def approve(replay_id: int, *, user: roles.User, reason: str) -> None:
    """Let another person's replay start."""
    steering.steer(replay_id, "approve", user=user, reason=reason)


def pause(replay_id: int, *, user: roles.User, reason: str = "") -> None:
    """Release no more of its jobs for now."""
    steering.steer(replay_id, "pause", user=user, reason=reason)


def resume(replay_id: int, *, user: roles.User, reason: str) -> None:
    """Go on after a pause or a halt, with a new canary."""
    steering.steer(replay_id, "resume", user=user, reason=reason)


def cancel(replay_id: int, *, user: roles.User, reason: str = "") -> None:
    """Open the dead letters again whose jobs have not been released."""
    steering.steer(replay_id, "cancel", user=user, reason=reason)


def _visible(letters: _Letters, user: roles.User) -> QuerySet[DeadLetter]:
    roles.require(user, roles.VIEW)
    if isinstance(letters, QuerySet) and letters.model is DeadLetter:
        # By their ids, so that a slice, an order or a join that repeats rows makes no difference.
        letters = letters.values_list("pk", flat=True)
    elif isinstance(letters, QuerySet | str):
        raise TypeError("Give a queryset of DeadLetter, or a list of their ids.")
    ids = {int(pk) for pk in letters}  # type: ignore[arg-type]
    return roles.within(user, roles.VIEW, replays.letters(ids))
