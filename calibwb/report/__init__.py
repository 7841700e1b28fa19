"""Charts and the sign-off report."""
