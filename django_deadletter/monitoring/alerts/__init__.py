"""Alerts: found in the database by `detectors`, stored by `raising`, and sent by `delivery`."""
