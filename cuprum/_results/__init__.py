"""What came of a run: results, errors, messages and events."""
