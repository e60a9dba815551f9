"""Scenarios run headless, as tests."""
