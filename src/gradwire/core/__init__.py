"""What every feature shares: errors, handles, entry masks, and hooks into calls and steps."""
