"""The rows of jobs that another system's workers run."""
