"""Equality saturation on egglog, and extraction of the cheapest graph. egglog is imported on first use."""
