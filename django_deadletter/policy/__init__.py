"""What a project declares about its tasks, and the rules that follow without a database."""
