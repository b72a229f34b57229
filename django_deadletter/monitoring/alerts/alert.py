"""The content of an alert, and its link to the console."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from urllib.parse import urlencode

from django.conf import settings
from django.urls import NoReverseMatch, get_resolver, get_script_prefix, reverse

from ...core.conf import config
from ...core.text import one_line


@dataclass(frozen=True)
class Alert:
    """One notice of a problem. It holds no arguments, and no error text, which may repeat them."""

    # One of those that `detectors` declares.
    kind: str
    summary: str
    count: int
    first_seen: datetime
    link: str = ""
    task: str = ""
    queue: str = ""
    job_id: int | None = None
    attempt: int | None = None
    category: str = ""
    owner: str = ""
    environment: str = ""

    @property
    def title(self) -> str:
        return one_line(f"[{self.environment}] {self.summary}", 300)

    def details(self) -> list[str]:
        facts = {
            "Task": self.task,
            "Queue": self.queue,
            "Job": self.job_id,
            "Attempt": self.attempt,
            "Category": self.category,
            "First seen": f"{self.first_seen.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC",
            "Owner": self.owner,
            "Link": self.link,
        }
        return [f"{name}: {one_line(str(value), 2000)}" for name, value in facts.items() if value]


def link(page: str, *args: object, **query: str) -> str:
    """Return the URL of a console page on the first admin site that has it, or an empty string."""
    if not getattr(settings, "ROOT_URLCONF", None):
        return ""
    try:
        sites = get_resolver().app_dict.get("admin", [])
    except Exception:  # A worker's image may lack what the site's views import.
        return ""
    for site in sorted(sites, key=lambda name: name != "admin"):
        with suppress(NoReverseMatch):
            path = reverse(f"admin:django_deadletter_{page}", args=args, current_app=site)
            # The script prefix belongs to a thread, and nothing has set it in this one.
            prefix = (settings.FORCE_SCRIPT_NAME or "").rstrip("/")
            url = f"{config().ALERT_BASE_URL}{prefix}/{path.removeprefix(get_script_prefix())}"
            return f"{url}?{urlencode(query)}" if query else url
    return ""
