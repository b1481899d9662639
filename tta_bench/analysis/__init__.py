"""Selection, scoring and pairing of stored cells. It returns data, never sentences."""
