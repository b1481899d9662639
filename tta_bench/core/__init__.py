"""Errors, limits, hashing, files, options, the registry and plugins."""
