"""Runs that outlive their host: ``submit``, ``attach``, and the directory that joins the two."""
