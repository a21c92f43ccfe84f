"""The pytest plugin's parts, and a small model and an accuracy check for tests."""
