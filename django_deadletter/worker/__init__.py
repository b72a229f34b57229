"""The worker's processes and the channels between them."""
