"""Temporary files, and the sweep of those that killed processes left behind.

These modules import `tempfile`, which is slow, so their users import them when they first need a file.
"""
