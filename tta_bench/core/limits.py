"""Stated limits, set well above real use. Input past one is refused before any work."""

MAX_IMAGE_PIXELS = 80_000_000
MIN_SIZE = 32
MAX_SIZE = 2048
MAX_CELLS = 20_000
MAX_EPOCHS = 1000
MAX_BATCH_SIZE = 1024
MAX_ROUNDS = 100
MAX_WORKERS = 256
MAX_TRIALS = 1000
