"""Each target's rules as data, in one TOML file per target."""
