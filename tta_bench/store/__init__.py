"""Stored results: schema, codec and journal."""
