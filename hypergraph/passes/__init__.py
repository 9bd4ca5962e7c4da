"""What every analysis and transformation of a graph is built from."""
