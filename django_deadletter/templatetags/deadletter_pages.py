"""A template tag for the links between the pages of one section."""

from typing import Any

from django import template
from django.core.paginator import Page

register = template.Library()


@register.inclusion_tag("django_deadletter/parts/pages.html", takes_context=True)
def page_links(context: Any, page: "Page[Any]", name: str) -> dict[str, Any]:
    """Link to the other pages. `name` is their parameter, and the id of their section."""
    query, links = context["request"].GET.copy(), []
    for number in page.paginator.get_elided_page_range(page.number):
        query[name] = number
        is_link = isinstance(number, int) and number != page.number
        links.append((number, f"?{query.urlencode()}#{name}" if is_link else ""))
    return {"links": links if page.has_other_pages() else [], "current": page.number}
