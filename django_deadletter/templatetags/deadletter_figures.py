"""Template filters for numbers and ages."""

from django import template

from ..core.figures import age, number

register = template.Library()
register.filter(number)
register.filter(age)
