"""SQL text to typed statements."""
