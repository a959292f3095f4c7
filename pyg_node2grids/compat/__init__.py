"""All that exists only for what users stored, or wrote, with earlier releases."""
