"""What every feature shares: errors, handles, names, parameter slots and module calls."""
