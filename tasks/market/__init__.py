"""Up/down prediction markets as an offline-RL problem.

`reading` turns a table into a `Market`, and `prepared` splits it. The `simulator` trades it, both for the behaviour
policy's `log` and for `scoring`. `splits` is what an algorithm trains on, and `acting` runs a policy on new rows.
`series` holds all that does not depend on what is traded. `positions` uses that, and `reading`, for ordinary assets.
"""
