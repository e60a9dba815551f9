"""Analyses that say what is wrong. Each returns data; views draw it."""
