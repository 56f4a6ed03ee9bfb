"""Windows: a Job Object per stage, and pipes that are only read when they hold something."""
