"""The search of a task's code for the literals that name its effects, to notice a rename."""
