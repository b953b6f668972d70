"""One file for each engine. `_step/adapter.py` has the questions that they answer."""
