"""The generated sample datasets."""
