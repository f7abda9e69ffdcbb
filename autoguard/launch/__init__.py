"""`autoguard run`: guards a command that knows nothing of the guard."""
