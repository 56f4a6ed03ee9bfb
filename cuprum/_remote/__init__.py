"""Stages that run somewhere else, through the client program that a ``Via`` names."""
