"""Ready-made streams, one for each task. Each is a few lines of public transforms: copy one to change it."""

from viewgrain.pipeline.recipes.classification import classification
from viewgrain.pipeline.recipes.diffusion import diffusion
from viewgrain.pipeline.recipes.latents import latents

__all__ = ["classification", "diffusion", "latents"]
