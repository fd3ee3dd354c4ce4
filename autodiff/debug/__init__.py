"""Tools for looking at a program: `detect_nans`, `explain`, printing and hints."""
