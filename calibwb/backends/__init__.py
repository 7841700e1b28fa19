"""The Backend interface, and the files in a study's compiler/ and host/ directories."""
