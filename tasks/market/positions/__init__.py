"""Short, flat or long positions in ordinary assets, as an offline-RL problem.

`reading` turns a table of bars into a `Panel`, and `prepared` splits it. `schema` makes the states, and `splits` is
what an algorithm trains on. `trading` backtests positions, for `evaluation` and its `baselines`, and `acting` runs a
policy on new bars.
"""
