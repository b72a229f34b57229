"""Exports dead letters as redacted records, and streams those as CSV or JSON Lines."""

import csv
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, tzinfo
from io import StringIO
from itertools import chain
from typing import Any

from django.core.serializers.json import DjangoJSONEncoder
from django.db.models import Case, F, OuterRef, Q, QuerySet, Subquery, TextField, When, Window
from django.db.models.functions import Length, RowNumber
from django.db.models.lookups import LessThan
from django.utils import timezone

from ...core.text import one_line
from ...models import Attempt, Effect, Job, Tag
from ...models.base import as_aware
from ...policy.definitions import find_definition
from ...services import redacted
from ...store import journals
from ...store.dead_letters import replays
from . import journal

FORMATS = {"csv": "text/csv", "jsonl": "application/x-ndjson"}
COLUMNS = (
    "id",
    "job",
    "state",
    "task",
    "category",
    "reason",
    "error_type",
    "message",
    "fingerprint",
    "idempotency_key",
    "tags",
    "attempts",
    "replays",
    "queue",
    "source",
    "environment",
    "owner",
    "code_version",
    "created_at",
    "died_at",
    "arguments",
    "journal",
)
# Without it, Excel reads UTF-8 in the computer's own code page.
_BYTE_ORDER_MARK = "\ufeff"
_BATCH = 500
_ENTRIES = 100
_SMALL_PAYLOAD = 50_000
_LONGEST_CELL = 32_000  # Excel's limit is 32,767.
# Text that a spreadsheet would run as a formula (full-width signs too) or rewrite as a number.
_NEEDS_QUOTE_PREFIX = re.compile(
    r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|(0\d+|\d{16,}|\d+[eE]\d+)$",
)


def summaries(ids: Sequence[int]) -> Iterator[dict[str, Any]]:
    """Yield a record without arguments for each dead letter, in the order of the ids."""
    for batch in _batches(ids):
        yield from _summaries(batch)


def records(ids: Sequence[int]) -> Iterator[dict[str, Any]]:
    """Yield a record for each dead letter, with redacted arguments and its journal, in order."""
    for batch in _batches(ids):
        rows = _summaries(batch)
        # Large payloads are read one at a time, so that a batch of them cannot fill the memory.
        size = Length("payload") + Length("secrets") + Length("original_payload")
        is_small = LessThan(size, _SMALL_PAYLOAD)
        small = {
            f"small_{name}": Case(When(is_small, then=name), output_field=TextField())
            for name in redacted.ARGUMENT_FIELDS
        }
        jobs = Job.objects.filter(pk__in=[row["job"] for row in rows])
        stored = {pk: parts for pk, *parts in jobs.annotate(**small).values_list("pk", *small)}
        journals = _journals(jobs)
        for row in rows:
            parts = stored.get(row["job"])
            if parts and parts[0] is None:
                large = jobs.filter(pk=row["job"]).values_list(*redacted.ARGUMENT_FIELDS).first()
                parts = large and list(large)
            if parts:  # Otherwise it was pruned meanwhile.
                job = Job(
                    task=row["task"], **dict(zip(redacted.ARGUMENT_FIELDS, parts, strict=True))
                )
                arguments = redacted.arguments_of(job, redacted.SHOWN)
                yield row | {"arguments": arguments, "journal": journals.get(row["job"], [])}


def lines(rows: Iterable[dict[str, Any]], format: str) -> Iterator[str]:
    """Return the lines of a file, whose times are in the current time zone."""
    # The zone is read now, because a download is streamed after the middleware has returned.
    zone = timezone.get_current_timezone()
    local = (
        _in_zone(row, zone) | {"journal": [_in_zone(entry, zone) for entry in row["journal"]]}
        for row in rows
    )
    if format == "jsonl":
        return (f"{strict_json(row)}\n" for row in local)
    cells = (_csv_line(_cell(row[name]) for name in COLUMNS) for row in local)
    return chain([_BYTE_ORDER_MARK + _csv_line(COLUMNS)], cells)


def strict_json(value: Any, ensure_ascii: bool = True) -> str:
    """Return JSON that any parser reads. NaN and the infinities, which JSON lacks, become text."""
    try:
        return json.dumps(value, cls=DjangoJSONEncoder, ensure_ascii=ensure_ascii, allow_nan=False)
    except ValueError:
        finite = json.loads(json.dumps(value, cls=DjangoJSONEncoder), parse_constant=str)
        return json.dumps(finite, ensure_ascii=ensure_ascii)


def _in_zone(row: dict[str, Any], zone: tzinfo) -> dict[str, Any]:
    times = ((name, value) for name, value in row.items() if isinstance(value, datetime))
    return row | {name: as_aware(time).astimezone(zone) for name, time in times}


def _journals(jobs: QuerySet[Job]) -> dict[int, list[journal.Row]]:
    """Return by job the latest entries of its journal, without their results."""
    may_have = jobs.filter(Q(has_effects=True) | ~Q(key_digest=""))
    owners = {
        job: journals.owner_of(job) for job in may_have.only("task", "key_digest", "key_scope")
    }
    place = Window(RowNumber(), partition_by=["owner", "task"], order_by="-pk")
    entries = Effect.objects.filter(owner__in=owners.values()).defer("result").annotate(place=place)
    by_owner = defaultdict(list)
    for entry in entries.filter(place__lte=_ENTRIES).order_by("pk"):
        by_owner[entry.owner].append(entry)
    found = {}
    for job, owner in owners.items():
        if entries_of_owner := by_owner[owner]:
            tasks = journals.task_names(job, find_definition(job.task).names)
            found[job.pk] = [journal.facts(x) for x in entries_of_owner if x.task in tasks]
    return found


def _batches(ids: Sequence[int]) -> Iterator[Sequence[int]]:
    return (ids[start : start + _BATCH] for start in range(0, len(ids), _BATCH))


def _summaries(ids: Sequence[int]) -> list[dict[str, Any]]:
    last = Attempt.objects.filter(job=OuterRef("job")).order_by("-number")
    joined: dict[str, Any] = {n: F(f"job__{n}") for n in ("attempts", "replays")}
    letters = replays.letters(ids).annotate(**joined, message=Subquery(last.values("message")[:1]))
    columns = [name for name in COLUMNS if name not in ("tags", "arguments", "journal")]
    rows = {row["id"]: row for row in letters.values(*columns)}
    tags = defaultdict(list)
    of_jobs = Tag.objects.filter(job__in=[row["job"] for row in rows.values()]).order_by("name")
    for job, name in of_jobs.values_list("job", "name"):
        tags[job].append(name)
    return [rows[pk] | {"tags": tags[rows[pk]["job"]]} for pk in ids if pk in rows]


def _cell(value: Any) -> str | int:
    if isinstance(value, int):
        return value
    if isinstance(value, datetime):
        return value.isoformat(timespec="seconds")
    text = strict_json(value, ensure_ascii=False) if isinstance(value, dict | list) else value or ""
    return one_line(f"'{text}" if _NEEDS_QUOTE_PREFIX.match(text) else text, _LONGEST_CELL)


def _csv_line(cells: Iterable[str | int]) -> str:
    csv.writer(line := StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerow(cells)
    return line.getvalue()
