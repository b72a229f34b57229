"""People's decisions: replays, edits, settling, casework, pauses, job controls and roles."""
