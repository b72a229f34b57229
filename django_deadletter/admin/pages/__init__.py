"""The console's pages, which only read: a `ModelAdmin` for each list, and their parts."""
