"""Up/down prediction markets: states, the simulator and the backtest."""
