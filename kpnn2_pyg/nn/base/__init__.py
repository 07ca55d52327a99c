"""What every layer shares: its edges, its guards, and how it notices a user's changes."""
