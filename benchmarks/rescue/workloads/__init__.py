"""What is trained: data, models, schedules and faults. Nothing here knows of a guard."""
