"""Harm in, finding out. Nothing here runs on a healthy step."""
