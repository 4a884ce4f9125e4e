"""Image and video files as arrays, and drawing on images."""
