"""A replay in progress: its dry run, its pace, its canary and its controls."""
