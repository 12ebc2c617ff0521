"""From a config and the headers of its files to a frozen plan, before any job starts."""
