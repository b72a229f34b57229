"""The job that enqueued a job, and the jobs that it enqueued, as far as a viewer may see them."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from django.utils.translation import gettext as _

from ...core.figures import number
from ...models import Effect, Job, Member
from ...services import roles
from ...services.visibility import visible

_LISTED = 10
# Children are counted up to this number, so that a job with a million opens as fast as any.
_COUNTED = 10_000


@dataclass
class Relative:
    id: int
    task: str
    state: str

    def __str__(self) -> str:
        return f"Job {self.id} ({self.state}): {self.task}"

    @property
    def state_label(self) -> str:
        return str(Job.State(self.state).label)


@dataclass
class Lineage:
    parent: Relative | None = None
    # What to say of a parent that cannot be opened.
    parent_note: str = ""
    is_parent_hidden: bool = False
    # The name and the job of each gather that it is a member of.
    gathers: list[tuple[str, Relative]] = field(default_factory=list)
    # Some of the children, with the dead ones first.
    children: list[Relative] = field(default_factory=list)
    # How many children are in each state. It is empty if there are too many to count.
    children_by_state: dict[str, int] = field(default_factory=dict)

    @property
    def is_uncounted(self) -> bool:
        return bool(self.children) and not self.children_by_state

    @property
    def has_more(self) -> bool:
        return sum(self.children_by_state.values()) != len(self.children)

    @property
    def too_many(self) -> str:
        return _("There are more than %(count)s.") % {"count": number(_COUNTED)}

    @property
    def counts(self) -> list[tuple[str, str, int]]:
        """Each state with its label and its number of children."""
        return [(s, str(Job.State(s).label), n) for s, n in self.children_by_state.items()]


def relatives(user: Any, **condition: Any) -> list[Relative]:
    """Return the jobs that meet a condition, of those that a user may see."""
    rows = Job.objects.filter(**condition)
    if user is not None:
        rows = visible(user, rows) if roles.may(user, "view_job") else rows.none()
    return [Relative(*row) for row in rows.values_list("pk", "task", "state")[: _COUNTED + 1]]


def of(job: Job, user: Any = None) -> Lineage:
    """Return a job's parents and children. With a user, it has only the jobs that they may see."""
    lineage = Lineage()
    memberships = Member.objects.filter(job_id=job.pk).values("gather_id")
    gathers = list(
        Effect.objects.filter(pk__in=memberships).values_list("name", "job_id")[:_LISTED]
    )
    parents = {each.id: each for each in relatives(user, pk__in=[pk for _, pk in gathers])}
    lineage.gathers = [(name, parents[pk]) for name, pk in gathers if pk in parents]
    if job.parent:
        if found := relatives(user, pk=job.parent):
            (lineage.parent,) = found
        elif Job.objects.filter(pk=job.parent).exists():
            lineage.parent_note, lineage.is_parent_hidden = _("A job that you may not see"), True
        else:
            lineage.parent_note = _("Job %(id)s, which is no longer kept") % {"id": job.parent}
    children = relatives(user, parent=job.pk)
    children.sort(key=lambda child: (child.state != Job.State.DEAD, child.id))
    lineage.children = children[:_LISTED]
    if len(children) <= _COUNTED:
        lineage.children_by_state = dict(Counter(child.state for child in children))
    return lineage
