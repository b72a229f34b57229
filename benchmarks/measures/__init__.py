"""Each module has `measure(run)`, which prints its table and returns its targets."""

NAMES = [
    "noop",
    "insert",
    "protected",
    "options",
    "latency",
    "enqueue",
    "deaths",
    "idle",
    "memory",
    "growth",
    "stored",
    "threads",
    "sqlite",
    "workers",
]
