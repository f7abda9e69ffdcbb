"""What the guard did and saw: the record types, and the log that holds them. No torch."""
