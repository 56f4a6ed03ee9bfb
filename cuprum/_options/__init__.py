"""How a command is to be run: the options, where its streams go, scopes and budgets."""
