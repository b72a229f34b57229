"""Dead letters and replay for django-q2, whose internals `cluster` and `packages` rely on."""
