"""A model as judge: what it is shown, how it is asked, and the reward that joins the two."""
