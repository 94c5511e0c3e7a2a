"""Logs in which each row is a whole episode: their models of rewards and propensities, and their estimator."""
