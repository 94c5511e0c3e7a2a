"""The pictures that rows give: finding, fetching and checking them."""
