"""The sign-off policy, gates, device comparisons and the approval log."""
