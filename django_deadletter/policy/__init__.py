"""What a project declares about its tasks. Nothing here uses the database."""
