"""Carries out the decisions of ``_core`` on an operating system, real or simulated.

The engine holds no policy and runs none of the user's code. It is given a ``Plan`` (``plan.py``).
The caller's thread spawns the plan's stages (``launch.py``). From then on one background thread,
the supervisor (``supervisor.py``), looks after the run by way of an ``Executor`` (``executor.py``).
The caller and the supervisor meet in a ``SharedRun`` (``shared.py``).
"""
