"""kobold."""
