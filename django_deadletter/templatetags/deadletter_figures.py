"""Template filters for numbers and ages."""

from django import template

from ..core.figures import age, estimate, number, share

register = template.Library()
register.filter(number)
register.filter(age)
register.filter(estimate)
register.filter(share)
