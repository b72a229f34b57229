"""A preview's verdicts summed up as a `Plan`, and a confirmation's result as a `Receipt`."""

import hashlib
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property

import msgspec
from django.utils.translation import gettext as _

from ..core.conf import config
from ..models import AuditEvent, Effect, Replay
from ..policy.definitions import find_definition
from ..policy.options import Policy
from ..store import db
from ..store.sets import ids_of
from . import roles, visibility
from .selection import Selection
from .verdicts import CHOICES, UNBLOCKED, Cause, Letters, Verdict


@dataclass(frozen=True)
class TaskShare:
    """One task's part of a plan."""

    name: str
    count: int
    policy: Policy
    # How many of its jobs have a recorded effect.
    recorded: int

    @property
    def is_risky(self) -> bool:
        return self.policy.side_effects is None or bool(self.policy.side_effects or self.recorded)

    @property
    def risk(self) -> str:
        """A phrase that says which side effects a replay of these jobs may repeat."""
        declared = self.policy.side_effects
        values = {"effects": ", ".join(declared or ()), "part": self.recorded, "all": self.count}
        # Nothing tells us that all of a task's side effects go through `effect`.
        if self.recorded == self.count:
            risk = _("recorded effects are not repeated, but anything done outside them may be")
            return f"{values['effects']}; {risk}" if declared else risk
        if declared:
            risk = _("may repeat: %(effects)s") % values
        else:
            is_harmless = declared is not None and not self.recorded
            risk = _("no side effects") if is_harmless else _("side effects unknown")
        if self.recorded:
            risk += (
                "; "
                + _("%(part)s of %(all)s have recorded effects, which are not repeated") % values
            )
        return risk


@dataclass(frozen=True)
class EffectShare:
    """How many of one task's dead letters have one entry of the journal in each state."""

    task: str
    name: str
    kind: str
    done: int = 0
    not_performed: int = 0
    started: int = 0
    waiting: int = 0
    # The waits that have expired for good. One that a replay reopens counts as waiting.
    expired: int = 0

    @property
    def kind_label(self) -> str:
        return str(Effect.Kind(self.kind).label)


@dataclass(frozen=True)
class Plan:
    """The verdicts of a preview, grouped for the person who has to decide."""

    verdicts: list[Verdict]

    @cached_property
    def ready(self) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if verdict.cause is None]

    @cached_property
    def needs_choice(self) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if verdict.cause in CHOICES]

    @cached_property
    def blocked(self) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if verdict.cause not in UNBLOCKED]

    @cached_property
    def offered(self) -> list[Verdict]:
        """The verdicts that a person may confirm: ready, or in need of a choice."""
        return [verdict for verdict in self.verdicts if verdict.cause in UNBLOCKED]

    @cached_property
    def by_cause(self) -> dict[Cause, list[Verdict]]:
        groups: dict[Cause, list[Verdict]] = {cause: [] for cause in Cause}
        for verdict in self.verdicts:
            if verdict.cause is not None:
                groups[verdict.cause].append(verdict)
        return {cause: group for cause, group in groups.items() if group}

    @cached_property
    def tasks(self) -> list[TaskShare]:
        counts = Counter([verdict.task for verdict in self.offered])
        recorded = Counter(
            [
                v.task
                for v in self.offered
                if v.effects and any(e.kind == "effect" for e in v.effects)
            ]
        )
        return [
            TaskShare(name, n, find_definition(name).policy, recorded[name])
            for name, n in counts.most_common()
        ]

    @cached_property
    def effects(self) -> list[EffectShare]:
        """
        The journals' entries by task and name.

        Blocked dead letters count too, or the effects in doubt would not show.
        """
        counts: dict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
        found = Counter((v.task, e.name, e.kind, e.state) for v in self.verdicts for e in v.effects)
        for (task, name, kind, state), count in found.items():
            counts[task, name, kind][state] = count
        return [
            EffectShare(task, name, kind, **states) for (task, name, kind), states in counts.items()
        ]

    @property
    def asks_again(self) -> bool:
        """Whether a job that would run has an effect in doubt, which it can settle itself."""
        return any(effect.in_doubt for verdict in self.offered for effect in verdict.effects)

    @property
    def selection(self) -> Selection:
        return {verdict.letter: verdict.revision for verdict in self.offered}

    def chosen(self, force: bool) -> "Plan":
        """Return the part of the plan that a confirmation would run."""
        return Plan(self.offered if force else self.ready)

    def left_out(self, force: bool) -> list[Verdict]:
        return self.blocked if force else self.needs_choice + self.blocked

    @property
    def digest(self) -> str:
        """A hash that changes with anything that a person was told about what would run."""
        tasks = [
            (task.name, task.policy.side_effects, task.recorded, task.policy.needs_approval)
            for task in self.tasks
        ]
        letters = [verdict.letter for verdict in self.offered]
        risks = [(v.letter, v.cause) for v in self.needs_choice if v.cause != Cause.NOT_RETRYABLE]
        return hashlib.sha256(msgspec.json.encode((letters, repr(tasks), repr(risks)))).hexdigest()

    @property
    def needs_approval(self) -> bool:
        return any(task.policy.needs_approval for task in self.tasks)

    @property
    def is_bulk(self) -> bool:
        return len(self.offered) > 1


@dataclass(frozen=True)
class Receipt:
    """What a confirmation did, and which dead letters it left out."""

    done: list[Verdict]
    # Blocked since the preview, or in need of a choice that was not made.
    left_out: list[Verdict]
    # None where nothing was done.
    event: AuditEvent | None = None
    replay: Replay | None = None
    # Seconds until the replay starts.
    delay: float = 0.0

    @property
    def goes_on(self) -> bool:
        """Whether it was left to the workers. Nothing has then been done or left out yet."""
        return bool(self.event and self.event.bulk)


def for_user(
    verdicts: list[Verdict], letters: Letters, user: roles.User | None, permission: str
) -> Plan:
    """Return a plan of dead letters that this user may see. Those they may only see are blocked."""
    if user and config().ACCESS:
        visibility.hide_entries(user, verdicts)
    if user and not roles.covers_all_in_view(user, permission):
        with db.for_large_joins(parallel=False):
            outside = set(ids_of(roles.outside(user, permission, letters)))
        for verdict in verdicts:
            if verdict.letter in outside and verdict.cause in UNBLOCKED:
                verdict.cause = Cause.NOT_PERMITTED
    return Plan(verdicts)
