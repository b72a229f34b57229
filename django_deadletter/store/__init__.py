"""All SQL: the transitions of a job, the gate, leases and the other tables."""
