"""The augmentations of image classification and self-supervised learning."""
