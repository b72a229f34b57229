"""The commands that Django finds: `deadletter`, `runworker` and `rundev`."""
