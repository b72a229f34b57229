"""Settings for a worker whose writes are not fenced, to show that the checker would notice."""

import re

from django.apps import AppConfig

from .settings import *  # noqa: F403
from .settings import INSTALLED_APPS

INSTALLED_APPS = [*INSTALLED_APPS, f"{__name__}.Unfenced"]

_GUARDS = r"state \|\| '' IN \('running'\)", r"\w+\.token = v\.token"


class Unfenced(AppConfig):
    name = "tests.chaos"

    def ready(self):
        from django_deadletter.store import db, transitions

        fenced = transitions.apply_sql

        def unfenced(transition, *args):
            statement = fenced(transition, *args)
            for guard in _GUARDS if transition.source == "running" else ():
                statement, count = re.subn(guard, "true", statement)
                assert count == 1, f"Fencing has changed, and {__name__} no longer switches it off."
            return statement

        unfenced(transitions.SUCCEED, db.POSTGRES)
        transitions.apply_sql = unfenced
