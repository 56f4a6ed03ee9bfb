"""Every decision about signals, deadlines and outcomes. No I/O, no clock, no threads.

Times and durations are integer nanoseconds. ``None`` for a duration means "no limit".
"""
