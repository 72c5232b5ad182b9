"""Device memory that can be released and later resumed at the same addresses."""
