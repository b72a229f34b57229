"""Reports on the queue: alerts, metrics, health, checks, the doctor and the console's data."""
