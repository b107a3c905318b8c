"""Every sentence and table that the commands show."""
