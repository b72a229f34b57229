"""Middleware for `DEADLETTER["MIDDLEWARE"]`. Each module needs the extra of its name."""
