"""Record what a person knows about an effect: whether it happened, or was renamed."""
