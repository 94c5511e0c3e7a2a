"""The networks beside a policy: its reference and a critic."""
