"""The periodic services that give every waiting job a way out."""
