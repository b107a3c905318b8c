"""One record for each kernel: how to load it, call it, turn it on and know it in a log."""
