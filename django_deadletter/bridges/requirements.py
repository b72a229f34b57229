"""The check that a bridge's app makes of what is installed, before it imports its library."""

from importlib.util import find_spec

from django.apps import apps
from django.core.exceptions import ImproperlyConfigured


def require(bridge: str, *, module: str, extra: str, installed_apps: list[str]) -> None:
    if not find_spec(module):
        raise ImproperlyConfigured(f"{bridge} needs `pip install django-deadletter[{extra}]`.")
    for app in *installed_apps, "django_deadletter":
        if not apps.is_installed(app):
            raise ImproperlyConfigured(f'{bridge} needs "{app}" in INSTALLED_APPS.')
