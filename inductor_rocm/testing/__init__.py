"""A small model and an accuracy check, shared by the demo and the tests."""
