"""What the log says happened."""
