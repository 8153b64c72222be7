"""Layouts of posed views: images with cameras, grouped by scene or object."""
