"""Chat templates: from the messages that a client sends to the text of a prompt."""
