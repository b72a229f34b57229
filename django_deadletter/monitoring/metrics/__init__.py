"""The metrics, of which only `families` and `prometheus` need the optional Prometheus client."""
