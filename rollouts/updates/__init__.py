"""Draw the groups of each update, perhaps while earlier updates train."""
