"""The ``System`` of Windows. ``system.py`` puts the parts together.

Each stage has a Job Object, which holds all its descendants and kills them if this program dies. So
Windows needs no watcher, and no search of the machine's processes.
"""
