"""What a run reports to its caller: results, errors, messages and events."""
