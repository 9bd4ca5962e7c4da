"""The term language. `hypergraph` exports what an author needs.

`term` holds the syntax, and `wiring`, `arrays` and `layers` the functions that write it. `alignment` infers
every wire's axes, and `building` turns the result into a hypergraph with the operators of `operators`.
"""
