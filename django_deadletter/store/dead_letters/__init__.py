"""The reads and writes behind dead letters: their opening, casework, replays and erasure."""
