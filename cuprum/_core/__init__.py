"""Every decision about signals, deadlines and outcomes. No I/O, no clock, no threads.

Times and durations are integer nanoseconds. ``None`` for a duration means "no limit". All
classes here are immutable values, which any thread may use.
"""
