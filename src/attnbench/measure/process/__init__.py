"""The worker, which may die, and the supervisor, which never imports torch."""
