"""Bytes to pixels: pictures, video and the guarded decoder."""
