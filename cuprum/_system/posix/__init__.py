"""The ``System`` of Linux, macOS and the BSDs. ``system.py`` puts the parts together.

We use features that only Linux has where they are present, and do without them elsewhere.
"""
