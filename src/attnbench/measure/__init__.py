"""Floor 4: the timer, the judge, and the trial that joins them."""
