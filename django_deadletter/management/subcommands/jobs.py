"""List jobs and what they wait for, show one, or preview cancelling some and with --yes do it."""

from argparse import ArgumentParser, Namespace
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from textwrap import wrap
from typing import Any

from django.core.management import CommandError
from django.db.models import QuerySet

from ...models import DeadLetter, Job, Key, Tag
from ...models.job import TERMINAL
from ...monitoring import waits
from ...monitoring.inspection import next_steps
from ...services import auditing, job_controls, redacted, roles
from ...store.progress import Progress, of_jobs
from ...store.sets import id_set, one_of
from . import Exit, Report, _choosing, _controlling, _filters, _story
from ._choosing import capped
from ._terminal import progress, table

_FIELDS = (
    *("id", "state", "task", "queue", "priority", "source", "attempts", "reason"),
    *("idempotency_key", "ordering_key", "concurrency_key", "enqueued_at", "run_at", "finished_at"),
)
_LISTED = ("state", "enqueued_at", "task", "queue", "attempts", "next_step")


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("verb", nargs="?", default="list", choices=["list", "show", "cancel"])
    _filters.add_for_jobs(parser)
    add("--limit", type=_filters.number, help="list at most this many (default: 50)")
    _story.add_arguments(parser)
    _choosing.add_decision(parser, "cancel them")
    _controlling.add_members(parser)


def run(options: Namespace) -> Report:
    # An option that was ignored would mislead: `cancel --limit 5` would cancel them all.
    for name, verb in {
        "limit": "list",
        "attempt": "show",
        "yes": "cancel",
        "reason": "cancel",
        "members": "cancel",
    }.items():
        if getattr(options, name) and options.verb != verb:
            raise CommandError(f"--{name} goes with {verb}.", returncode=Exit.USAGE)
    return {"list": _list, "show": _show, "cancel": _cancel}[options.verb](options)


def _matching(options: Namespace) -> QuerySet[Job]:
    return _filters.jobs(options, _choosing.visible(options, Job.objects.all(), "view_job"))


def _list(options: Namespace) -> Report:
    jobs = _matching(options)
    matched = jobs.count()
    rows = _records([*jobs.defer(*redacted.LARGE_FIELDS).order_by("-pk")[: options.limit or 50]])
    cells = [[str(row["id"]), *(row[name] for name in _LISTED)] for row in rows]
    headings = ["id", "state", "enqueued", "task", "queue", "attempts", "next"]
    if any(row["progress"] for row in rows):
        headings.insert(-1, "progress")
        for row, line in zip(rows, cells, strict=True):
            line.insert(-1, _bar(row["progress"] and row["progress"] | {"note": ""}))
    lines = table(headings, cells, widest=200) if rows else []
    lines.append(f"{_counted(matched)}.")
    if matched > len(rows):
        lines[-1] += f" These are the newest {len(rows):,}; --limit shows more."
    elif not (rows or options.state):
        lines[-1] += " --state all includes those that have ended."
    return Report({"matched": matched, "jobs": rows}, lines)


def _show(options: Namespace) -> Report:
    if len(options.ids) != 1 or _filters.is_narrowed(options) or options.state or options.all:
        raise CommandError("show takes one job's id, and no filters.", returncode=Exit.USAGE)
    job = _matching(options).get()
    if options.attempt:
        return _story.attempts(job, options.attempt)
    (record,) = _records([job])
    letter = DeadLetter.objects.filter(job=job).values_list("pk", flat=True).first()
    story, told = _story.of(job, options)
    facts = {k: v for k, v in record.items() if k not in ("id", "state", "task", "next_step")}
    facts |= {"tags": ", ".join(record["tags"]), "dead_letter": str(letter or "")}
    facts["progress"] = _bar(record["progress"])
    facts["waits_for_job"] = str(record["waits_for_job"] or "")
    sections = {
        "What happens next": [record["next_step"]] if record["next_step"] else [],
        "Details": _story.facts(facts),
        **told,
    }
    lines = [f"Job {job.pk} ({job.state}): {job.task}", *_story.lines(sections)]
    return Report({**record, "dead_letter": letter, **story}, lines)


def _records(jobs: Sequence[Job]) -> list[dict[str, Any]]:
    keys = Key.objects.in_bulk({job.blocked_on for job in jobs if job.blocked_on})
    tags = defaultdict(list)
    tagged = Tag.objects.filter(one_of("job_id", [job.pk for job in jobs])).order_by("name")
    for job_id, name in tagged.values_list("job", "name"):
        tags[job_id].append(name)
    records, reported = [], of_jobs([job.pk for job in jobs])
    steps = dict(zip(jobs, next_steps.for_jobs(jobs), strict=True))
    for job in progress(jobs, len(jobs), "Reading"):
        key = keys.get(job.blocked_on)
        records.append(
            {
                **{name: getattr(job, name) for name in _FIELDS},
                "worker": job.worker if job.state == Job.State.RUNNING else None,
                "tags": tags[job.pk],
                "next_step": steps[job],
                "waits_for_job": waits.ahead(job, key),
                "progress": asdict(reported[job.pk]) if job.pk in reported else None,
            }
        )
    return records


def _bar(reported: dict[str, Any] | None) -> str:
    if not reported:
        return ""
    if (percent := (made := Progress(**reported)).percent) is None:
        return str(made)
    return f"[{'#' * (percent // 10):.<10}] {made}"


def _cancel(options: Namespace) -> Report:
    _filters.require_explicit(options, "job")
    decision = _choosing.who_and_why(options) if options.yes else {}
    if user := _choosing.user(options):
        roles.require(user, roles.CONTROL)
    if options.yes:
        auditing.checked_reason(options.reason)
    ids = list(job_controls.in_cancelling_order(_matching(options)).values_list("pk", flat=True))
    members = len(job_controls.members_to_cancel(ids, user))
    if decision:
        decision["with_members"] = options.members
    size = job_controls.MOST_AT_ONCE
    batches = (ids[start : start + size] for start in range(0, len(ids), size))
    found = (row for batch in batches for row in _cancel_batch(batch, user, decision))
    rows = list(progress(found, len(ids), "Jobs"))
    ready = [row for row in rows if not row["left_out"]]
    left_out = [f"  {row['left_out']}" for row in rows if row["left_out"]]

    lines = [f"{_counted(len(rows))}: {len(ready):,} ready, {len(left_out):,} left out."]
    shares = Counter(f"{row['task']} ({row['state']})" for row in ready)
    lines += capped([f"  {count:>7,}  {share}" for share, count in shares.most_common()], 50)
    if left_out:
        lines += ["Left out:", *capped(left_out)]
    lines += _controlling.about_members(members if ready else 0, options)
    if ready and options.yes:
        lines.append(f"Cancelled {_counted(len(ready))}.")
        if stopping := sum(row["state"] not in TERMINAL for row in ready):
            lines[-1] += f" {stopping:,} of them will end when their workers stop them."
    elif ready:
        for told, count in Counter(" ".join(row["preview"]) for row in ready).most_common(10):
            lines += [f"For {_counted(count)}:", *(f"  {line}" for line in wrap(told, 96))]
        lines.append("This was a preview. To cancel, add --yes --as USERNAME --reason TEXT.")
    done = len(ready) if options.yes else 0
    data = {"matched": len(rows), "ready": len(ready), "cancelled": done, "jobs": rows}
    data["members"] = members
    # A filter may match some that have just ended. An id was asked for by name.
    if options.yes and left_out and (options.ids or not done):
        return Report(data, lines, Exit.LEFT_OUT, f"{_counted(len(left_out))} not cancelled.")
    return Report(data, lines)


def _cancel_batch(
    ids: list[int], user: roles.User | None, decision: dict[str, Any]
) -> list[dict[str, Any]]:
    """Preview cancelling jobs, and with a decision do it. A job that was pruned gives no row."""
    jobs = Job.objects.filter(pk__in=id_set(ids))
    plan = job_controls.preview_cancellation(jobs, user)
    told = {job.pk: list(text) for text, some in plan.by_consequence().items() for job in some}
    left_out = plan.left_out
    if decision:
        # With --yes nobody has seen a preview, so a job that starts meanwhile is stopped too.
        chosen = dict.fromkeys(plan.selection, job_controls.RUNS)
        left_out = left_out | job_controls.cancel_selection(chosen, **decision).left_out
    return [
        {**job, "preview": told.get(job["id"], []), "left_out": left_out.get(job["id"])}
        for job in jobs.order_by("-pk").values("id", "task", "state")
    ]


def _counted(count: int) -> str:
    return _choosing.counted(count, "job")
