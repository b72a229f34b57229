"""Looking things up for a person: what the console and the commands both show."""
