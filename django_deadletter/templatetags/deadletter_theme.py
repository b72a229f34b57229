"""A template tag that says whose frame the console's pages are drawn in."""

from django import template
from django.apps import apps

register = template.Library()


@register.simple_tag
def admin_theme() -> str:
    """Return "unfold" or "jazzmin" if that app's templates come before the admin's, or else ""."""
    names = (app.name for app in apps.get_app_configs())
    first = next(n for n in names if n in ("unfold", "jazzmin", "django.contrib.admin"))
    return "" if first == "django.contrib.admin" else first
