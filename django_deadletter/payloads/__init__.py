"""A job's values: its arguments, their encoding and encryption, and the redaction of secrets."""
