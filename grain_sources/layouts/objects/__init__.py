"""Layouts with a mask for each object: DeepMind's multi-object datasets and Kubric's MOVi."""
