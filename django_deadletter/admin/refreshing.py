"""
Pages that keep themselves up to date.

Figures are refreshed in place, if the person asks for it, by parts/refresh.html and refresh.js.
The page of work under way reloads itself until that ends, because its buttons and forms change too.
"""

from datetime import datetime
from typing import Any

from django.contrib import messages
from django.http import HttpRequest


def context(request: HttpRequest, now: datetime) -> dict[str, Any]:
    """Return what a page needs to be refreshed in place."""
    # A refresh shows no messages, so it must not use up those that are meant for another tab.
    hidden = {"messages": ()} if "X-Deadletter-Refresh" in request.headers else {}
    return {"now": now, **hidden}


def is_still(request: HttpRequest) -> bool:
    """Return whether a page must not reload itself: it was told so, or has a warning to show."""
    levels = (told.level for told in messages.get_messages(request))
    return "still" in request.GET or any(level >= messages.WARNING for level in levels)
