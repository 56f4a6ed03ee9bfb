"""Living inside any host: its signal handlers, its forks and its green threads."""
