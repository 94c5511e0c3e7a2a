"""What any trading task on a time series needs: its calendar, states, leak guards, walk-forward splits and verdict.

All of it works on a `Timeline` or a `Backtest`, and none of it knows what is traded.
"""
