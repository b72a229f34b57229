"""
Which queued jobs a claim takes.

Queues take turns. In a queue the highest priority comes first, and then the lowest id. Jobs with a
`fair_key` give their places in that order to the keys whose turn it is.
"""
