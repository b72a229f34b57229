"""Finding, exporting and explaining single jobs and dead letters, for the console and commands."""
