"""What operations take and return: layouts, fresh memory and masks."""
