"""Pictures, latents and plain records."""
