"""Edit a dead letter's arguments, queue or limits before its replay."""
