"""Shows runs and jobs: as plain lines, on a terminal, in a notebook and on a page."""
