"""What an agent acts on: a user's tools and environments."""
