"""What is equal: the laws, proofs, the normal form and the checker."""
