"""The django-q2 bridge. Of django-q2's internals it relies on those in `cluster` and `packages`."""
