"""joined."""
