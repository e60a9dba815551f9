"""Heat maps, histograms and line plots as rows of styled text, for the TUI's panels and for inline results."""
