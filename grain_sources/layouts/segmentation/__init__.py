"""Layouts of photos with a class for each pixel."""
