"""Alerts: `detectors` finds them, `storing` stores them, and `delivery` sends them."""
