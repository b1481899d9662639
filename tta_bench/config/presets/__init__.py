"""The papers' experiments as config files."""
