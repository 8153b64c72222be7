"""Turns paths into a source in fixed stages: containers, wrapper folders, splits and the layout. Then the account."""
