"""The Attention Auto node. docs/choosing.md explains its method."""
