"""Puts findings into words, and the words where the user will see them."""
