"""Results as Rich renderables, shared by all front ends."""
