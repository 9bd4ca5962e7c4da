"""Tile programs as C with portable vector types."""
