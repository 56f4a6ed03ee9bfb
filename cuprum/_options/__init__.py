"""How to run it: options, streams, scopes and budgets."""
