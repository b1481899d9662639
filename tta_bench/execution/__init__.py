"""The worker process and the executors."""
