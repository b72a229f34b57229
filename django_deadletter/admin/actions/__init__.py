"""
The console's actions. Each parses a request, calls a service and renders the answer.

CONTRIBUTING.md has the steps to add one.
"""
