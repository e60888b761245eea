"""Precompiled headers that the user did not ask for: what goes into one, who may share it, and where it is kept.

`runners/precompiled.py` puts these together.
"""
