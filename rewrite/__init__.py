"""Prove deep-learning blocks equal and find their fastest form."""
