"""What application code calls: `task`, `enqueue`, `effect`, results and `current_job`."""
