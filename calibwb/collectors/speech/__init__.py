"""Utterances and transcripts for the task `transcription`."""
