"""A seeded generator of training loops, with its oracle."""
