"""Check a model against a target's rules, and rewrite it to meet them."""
