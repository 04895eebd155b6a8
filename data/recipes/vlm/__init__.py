"""Captions and conversations, with images and video, to the token rows of a VLM."""
