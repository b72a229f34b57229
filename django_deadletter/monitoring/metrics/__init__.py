"""The metrics. Only `families` and `prometheus` need an optional package."""
