"""The supervisor's side: plans, workers and monitoring, without torch."""
