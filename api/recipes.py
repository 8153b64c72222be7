"""Ready-made streams, one for each task. Each is a few lines of public transforms: copy one to change it."""

from viewgrain.pipeline.recipes.classification import classification

__all__ = ["classification"]
