"""Where workers live: processes, or Ray actors."""
