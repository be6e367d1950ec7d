"""The maths of the algorithm, on arrays."""
