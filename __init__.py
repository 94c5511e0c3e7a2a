"""Train policies from demonstrations, rewards or logged decisions."""

from litpolicy.runtime import aliases

aliases.install()
