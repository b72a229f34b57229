"""
What each release left in a database, in a folder named after it. Those folders never change.

`make` writes one, from the `story`. tests/test_stored.py opens them all with today's code.
"""
