"""Automatic diagnosis: run the set-up on the side, apply the rules, try the remedies."""
