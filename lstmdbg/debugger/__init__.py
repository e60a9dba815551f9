"""The cursor over a run: expressions, breakpoints, edits and history. It knows no user interface."""
