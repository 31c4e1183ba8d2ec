"""The log's events."""

LOG_FORMAT = 1
