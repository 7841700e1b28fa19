"""Convert images, audio and text to model inputs."""
