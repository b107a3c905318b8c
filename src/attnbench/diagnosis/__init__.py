"""Floor 3: the causes and remedies of errors."""
