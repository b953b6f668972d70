"""The life of a step, its records, and the verdict on them. It names no framework."""
