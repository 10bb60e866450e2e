"""How the GPUs were used, in a database of its own, so that no trouble with it reaches the queue.

Each stretch of time is added to a bucket of every width at once. Rolling up is then only forgetting the narrow
buckets, and cannot change a total.
"""
