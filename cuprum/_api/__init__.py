"""The caller's side: checks arguments, submits runs, waits, delivers output and raises."""
