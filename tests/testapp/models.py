from django.db import models


class Entry(models.Model):
    """Something for handlers to write."""

    label = models.CharField(max_length=50, unique=True)

    def __str__(self):
        return self.label
