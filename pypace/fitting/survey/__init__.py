"""Everything that calls the user's functions before the search for a table begins."""
