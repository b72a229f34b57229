"""Verdicts, summed up for the person who has to decide."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from django.utils.translation import gettext as _

from ..policy.definitions import find_definition
from ..policy.options import Policy
from .selection import Selection
from .verdicts import Cause, Verdict


@dataclass(frozen=True)
class TaskShare:
    """One task's part of a plan."""

    name: str
    count: int
    policy: Policy

    @property
    def risk(self) -> str:
        effects = self.policy.side_effects
        if effects is None:
            return _("side effects unknown")
        if not effects:
            return _("no side effects")
        return _("may repeat: %(effects)s") % {"effects": ", ".join(effects)}


@dataclass(frozen=True)
class Plan:
    verdicts: list[Verdict]

    @cached_property
    def ready(self) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if verdict.cause is None]

    @cached_property
    def needs_choice(self) -> list[Verdict]:
        return self.by_cause.get(Cause.NOT_RETRYABLE, [])

    @cached_property
    def blocked(self) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if verdict.is_blocked]

    @cached_property
    def offered(self) -> list[Verdict]:
        """Those that a person may confirm."""
        return [verdict for verdict in self.verdicts if not verdict.is_blocked]

    @cached_property
    def by_cause(self) -> dict[Cause, list[Verdict]]:
        groups: dict[Cause, list[Verdict]] = {cause: [] for cause in Cause}
        for verdict in self.verdicts:
            if verdict.cause:
                groups[verdict.cause].append(verdict)
        return {cause: group for cause, group in groups.items() if group}

    @cached_property
    def tasks(self) -> list[TaskShare]:
        counts = Counter(verdict.task for verdict in self.offered)
        return [
            TaskShare(name, n, find_definition(name).policy) for name, n in counts.most_common()
        ]

    @property
    def selection(self) -> Selection:
        return {verdict.letter: verdict.revision for verdict in self.offered}

    @property
    def is_bulk(self) -> bool:
        return len(self.offered) > 1
