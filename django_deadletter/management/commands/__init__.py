"""The commands that Django finds: `deadletter` and `runworker`."""
