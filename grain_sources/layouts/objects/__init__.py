"""Scenes with a mask for each object."""
