"""What a running engine serves over HTTP."""
