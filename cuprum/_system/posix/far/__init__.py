"""Stages that run somewhere else: the script for the far side, and our end of its connection."""
