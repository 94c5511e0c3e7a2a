"""Problems in which the order of decisions matters, each with a simulator, a logging policy and a good rule."""

import numpy as np
import pandas as pd


class Problem:
    """States are rows of numbers, one for each of the episodes that are played side by side."""

    def allowed(self, state):
        return None

    def play(self, act, episodes, seed):
        """Yield the states, actions and rewards of each step. Chance in the world does not depend on the policy's."""
        world, player = np.random.default_rng(seed).spawn(2)
        state = self.start(world, episodes)
        for _ in range(self.steps):
            action = np.asarray(act(player, state)).reshape(episodes)
            following, reward = self.step(world, state, action)
            yield state, action, reward
            state = following

    def mean_return(self, act, episodes):
        return sum(reward.mean() for _, _, reward in self.play(act, episodes, seed=1_000_000))

    def share_of_gain(self, policy, episodes=4000):
        """How much of the rule's gain over the log a `policy(states, mask)` earns."""
        own = self.mean_return(lambda _, state: policy(state.astype(np.float32), self.allowed(state)), episodes)
        logged = self.mean_return(self.logger, episodes)
        return (own - logged) / (self.mean_return(lambda _, state: self.rule(state), episodes) - logged)

    def log(self, rows, seed):
        parts = []
        for step, (state, action, reward) in enumerate(self.play(self.logger, rows // self.steps, seed)):
            part = pd.DataFrame(state).add_prefix("obs_")
            part = part.assign(episode=part.index, step=step, action=action, reward=reward)
            part["timeout"] = int(step == self.steps - 1)
            mask = self.allowed(state)
            parts.append(part if mask is None else part.join(pd.DataFrame(mask.astype(int)).add_prefix("action_mask_")))
        return pd.concat(parts).sort_values(["episode", "step"]).round(4)


class Holding(Problem):
    """Be short, flat or long on a slow signal. One step's gain never pays for a trade, but a few steps' gains do."""

    steps = 200

    def start(self, random, count):
        return np.c_[random.normal(size=count), np.zeros(count), random.normal(size=(count, 3))]

    def step(self, random, state, action):
        count, signal, position = len(state), state[:, 0], action - 1.0
        reward = position * (0.1 * signal + random.normal(size=count)) - 0.3 * abs(position - state[:, 1])
        signal = 0.97 * signal + np.sqrt(1 - 0.97**2) * random.normal(size=count)
        return np.c_[signal, position, random.normal(size=(count, 3))], reward

    def logger(self, random, state):
        stays = random.random(len(state)) < 0.7
        return np.where(stays, state[:, 1] + 1, random.integers(3, size=len(state))).astype(int)

    def rule(self, state):
        return (np.where(abs(state[:, 0]) > 0.5, np.sign(state[:, 0]), state[:, 1]) + 1).astype(int)


class Stock(Problem):
    """Order 0 to 40 units, which arrive after the next day's sales. Demand follows the week, and the store holds 80."""

    steps = 56

    def start(self, random, count):
        return np.c_[random.integers(10, 40, count), np.zeros(count), random.integers(7, size=count)].astype(float)

    def step(self, random, state, action):
        stock, coming, day = state.T
        sold = np.minimum(stock, random.poisson(14 * np.where(day >= 5, 1.6, 0.8)))
        reward = 5 * sold - 30 * action - 12 * (action > 0) - 0.15 * (stock - sold)
        return np.c_[stock - sold + coming, 10 * action, (day + 1) % 7], reward

    def allowed(self, state):
        return state[:, :1] + state[:, 1:2] + 10 * np.arange(5) <= 80

    def logger(self, random, state):
        habit = np.where(state[:, 0] + state[:, 1] < 45, 1, 0)
        explored = (random.random((len(state), 5)) * self.allowed(state)).argmax(1)
        return np.where(random.random(len(state)) < 0.75, habit, explored)

    def rule(self, state):
        is_before_weekend = (state[:, 2] >= 3) & (state[:, 2] <= 5)
        return np.where(state[:, 0] + state[:, 1] < 38 * np.where(is_before_weekend, 1.05, 0.75), 4, 0)


class Repairs(Problem):
    """Run a machine, service it or replace it. Wear lowers its output and risks a breakdown, and prices drift."""

    steps = 100

    def start(self, random, count):
        return np.c_[random.random(count) / 2, random.normal(size=(count, 2))]

    def step(self, random, state, action):
        count = len(state)
        wear, price, _ = state.T
        breaks = (random.random(count) < 0.1 * wear**3) & (action == 0)
        output = (2 + price / 2) * (1 - wear / 2) * (action == 0)
        reward = output - 0.5 * (action == 1) - 5 * (action == 2) - 20 * breaks + random.normal(size=count) / 2
        wear = np.choose(action, [wear + random.exponential(0.06, count), 0.6 * wear, 0]) * ~breaks
        price = 0.8 * price + 0.6 * random.normal(size=count)
        return np.c_[wear, price, random.normal(size=count)], reward

    def logger(self, random, state):
        habit = np.where(state[:, 0] > 1, 2, 0)
        return np.where(random.random(len(state)) < 0.88, habit, random.integers(3, size=len(state)))

    def rule(self, state):
        return (state[:, 0] > 0.4 + 0.1 * state[:, 1]).astype(int)


class Dosing(Problem):
    """Give a dose from 0 to 1, which reaches the blood over the next steps. The level should stay at 1."""

    steps = 50

    def start(self, random, count):
        return np.c_[random.random(count), np.zeros(count), random.uniform(0.6, 1.4, count), random.normal(size=count)]

    def step(self, random, state, action):
        count = len(state)
        level, unabsorbed, sensitivity, _ = state.T
        reward = -((level - 1) ** 2) - 2 * np.maximum(level - 1.4, 0) - 0.1 * action + 0.2 * random.normal(size=count)
        level = np.maximum(0.7 * level + 0.6 * sensitivity * unabsorbed + 0.1 * random.normal(size=count), 0)
        return np.c_[level, 0.4 * unabsorbed + action, sensitivity, random.normal(size=count)], reward

    def logger(self, random, state):
        return (0.15 + 0.1 * (1 - state[:, 0]) + 0.15 * random.normal(size=len(state))).clip(0, 1)

    def rule(self, state):
        """Dose so that the level is expected to be just under 1 in two steps."""
        level, unabsorbed, sensitivity, _ = state.T
        next_level = 0.7 * level + 0.6 * sensitivity * unabsorbed
        return ((0.97 - 0.7 * next_level) / (0.6 * sensitivity) - 0.4 * unabsorbed).clip(0, 1)


class Noise(Problem):
    """Actions move the state, and the rewards are the same noise whatever is done, so no policy beats another."""

    steps = 25

    def start(self, random, count):
        return random.normal(size=(count, 4))

    def step(self, random, state, action):
        following = 0.8 * state + 0.6 * random.normal(size=state.shape)
        following[:, 0] += 0.3 * (action - 1)
        return following, state[:, 1] / 2 + random.normal(size=len(state))

    def logger(self, random, state):
        habit = np.where(state[:, 2] > 0, 2, 0)
        return np.where(random.random(len(state)) < 0.5, habit, random.integers(3, size=len(state)))


PROBLEMS = {"holding": Holding(), "stock": Stock(), "repairs": Repairs(), "dosing": Dosing()}
