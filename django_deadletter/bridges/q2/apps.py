"""The app that switches the django-q2 bridge on."""

from typing import Any

from django.apps import AppConfig
from django.core import checks
from django.db import DatabaseError

from ..requirements import require

# The releases whose internals we have tested. The extra in pyproject.toml says the same.
SERIES = (1, 11)


class Q2BridgeConfig(AppConfig):
    name = "django_deadletter.bridges.q2"
    label = "django_deadletter_q2"

    def ready(self) -> None:
        require(self.name, module="django_q", extra="q2", installed_apps=["django_q"])
        from ...policy import sources
        from . import cluster, packages

        checks.register(check_cluster)
        checks.register(check_schedules, checks.Tags.database)
        sources.register(packages.Q2Source())
        cluster.switch_on()


def check_cluster(**kwargs: Any) -> list[checks.CheckMessage]:
    import django_q
    from django_q.conf import Conf

    found: list[checks.CheckMessage] = []
    if django_q.VERSION[:2] != SERIES:
        ours, theirs = (".".join(map(str, version)) for version in (SERIES, django_q.VERSION))
        problem = f"The bridge works with django-q2 {ours}, and {theirs} is installed."
        hint = "Run `pip install django-deadletter[q2]`."
        found.append(checks.Error(problem, hint, id="django_deadletter.E004"))
    if Conf.SYNC:
        problem = 'With Q_CLUSTER["sync"], tasks run outside any cluster and make no dead letters.'
        hint = "In settings for tests, add this id to SILENCED_SYSTEM_CHECKS."
        found.append(checks.Warning(problem, hint, id="django_deadletter.W005"))
    return found


def check_schedules(databases: Any = None, **kwargs: Any) -> list[checks.CheckMessage]:
    """Warn of schedules that run in both systems. `migrate` runs this, and so does every deploy."""
    if not databases:
        return []
    from . import schedules

    try:
        twins = list(schedules.running_in_both())
    except DatabaseError:  # The tables are not migrated yet.
        return []
    if not twins:
        return []
    listed = "; ".join(f"{pk}, because {why}" for pk, why in twins[:5])
    problem = f"Schedules of django-q2 also run in django-deadletter ({len(twins)}): {listed}."
    hint = "Delete them in django-q2, and the code that creates them there."
    return [checks.Warning(problem, hint, id="django_deadletter.W020")]
