"""Episodes of many turns: a user's tools and environments, and the loop that plays them."""
