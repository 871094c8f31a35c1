"""What the commands show, in the terminal and in the report."""
