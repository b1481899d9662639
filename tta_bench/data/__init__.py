"""Dataset discovery, pairing, decoding, validation, leak detection and shifts. Imports no torch."""
