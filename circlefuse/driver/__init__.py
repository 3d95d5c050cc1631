"""Runs the engine for `optimize` and `explain`, with verification, tuning and the goal for memory around it."""
