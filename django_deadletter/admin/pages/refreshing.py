"""What a page needs to refresh itself with parts/refresh.html and refresh.js."""

from datetime import datetime
from typing import Any

from django.http import HttpRequest


def context(request: HttpRequest, now: datetime) -> dict[str, Any]:
    # A refresh shows no messages, so it must not use up those that are meant for another tab.
    messages = {"messages": ()} if "X-Deadletter-Refresh" in request.headers else {}
    return {"now": now, **messages}
