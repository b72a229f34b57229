"""The list of dead letters, with its filters, as a download."""

from collections.abc import AsyncIterator, Iterator
from datetime import datetime
from itertools import islice

from asgiref.sync import sync_to_async
from django.contrib.admin.options import IncorrectLookupParameters
from django.core.handlers.asgi import ASGIRequest
from django.http import HttpRequest, HttpResponseBadRequest, HttpResponseBase, StreamingHttpResponse
from django.utils import timezone
from django.utils.translation import gettext as _

from ...monitoring.inspection import export
from .. import lists
from ..base import ReadOnlyAdmin


def download(admin: ReadOnlyAdmin, request: HttpRequest) -> HttpResponseBase:
    filters = request.GET.copy()
    format = filters.pop("format", ["csv"])[-1]
    request.GET = filters  # type: ignore[assignment]
    if format not in export.FORMATS:
        return HttpResponseBadRequest(_("The format must be csv or jsonl."))
    try:
        ids = list(lists.matches(admin, request).values_list("pk", flat=True))
    except IncorrectLookupParameters:
        return HttpResponseBadRequest(_("That filter is not valid."))
    lines = export.lines(export.records(ids), format)
    chunks = iter(lambda: "".join(islice(lines, 100)), "")
    now = datetime.now(timezone.get_current_timezone())
    name = f"dead-letters-{now:%Y%m%d-%H%M%S}.{format}"
    return StreamingHttpResponse(
        _awaited(chunks) if isinstance(request, ASGIRequest) else chunks,
        content_type=f"{export.FORMATS[format]}; charset=utf-8",
        headers={"Content-Disposition": f'attachment; filename="{name}"'},
    )


async def _awaited(chunks: Iterator[str]) -> AsyncIterator[str]:
    """
    Yield the chunks asynchronously.

    Under ASGI, Django would read a plain iterator to its end before it sent anything.
    """
    while chunk := await sync_to_async(lambda: next(chunks, ""))():
        yield chunk
