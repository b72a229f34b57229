"""The migrations. One that has been released never changes."""
