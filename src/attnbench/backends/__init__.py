"""One record for each kernel: how to load it, call it and turn it on."""
