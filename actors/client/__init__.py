"""The Python clients, and `launch`."""
