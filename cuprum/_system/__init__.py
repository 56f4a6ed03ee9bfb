"""The real operating systems, behind the ``System`` protocol of ``_engine/system.py``.

``engines.py`` picks ``posix`` or ``windows``. ``processes`` reads the table of processes for
``posix``. The other modules here serve both.
"""
