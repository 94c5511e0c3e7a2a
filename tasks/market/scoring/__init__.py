"""Backtest a policy on up/down markets, beside the baselines, and put the result into words."""
