"""The pipeline that runs one attempt, its journal of effects, and how it ends."""
