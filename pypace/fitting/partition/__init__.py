"""Where the pieces begin and end."""
