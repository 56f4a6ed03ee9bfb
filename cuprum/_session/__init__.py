"""A bash whose state carries over from script to script. Each script is an ordinary run."""
