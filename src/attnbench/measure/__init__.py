"""The worker's side: everything that touches torch."""
