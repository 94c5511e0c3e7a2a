"""`TransitionData`: anyone's logged decisions."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from litpolicy.data.decisions import Act, Evaluation, TrainedPolicy
from litpolicy.data.offline_splits import Holdout
from litpolicy.data.readers.sources import require_one_path
from litpolicy.errors import require
from litpolicy.runtime.types import Json
from litpolicy.tasks.outcome import Outcome
from litpolicy.tasks.transitions.reading.actions import ActionType
from litpolicy.tasks.transitions.reading.time_limits import DoneMeans
from litpolicy.tasks.transitions.scoring import wording
from litpolicy.tasks.transitions.settings import LogSchema, LogSettings
from litpolicy.tasks.transitions.splits import LogSplits

from .offline import OfflineData


class TransitionData(OfflineData[LogSplits]):
    """Logged episodes with discrete or continuous actions.

    Args:
        path: A Minari folder or id; D4RL-style HDF5 or NPZ; a d3rlpy file; or a table with one row for each step or
            episode. Unset: random play, recorded in env_id or else in CartPole-v1.
        one_step: Each row of a table is a whole episode, such as an offer and its result. It implies raw_columns.
        raw_columns: A table's observations may have categories and blanks. Identifiers and times are left out.
        env_id: A Gymnasium environment to evaluate in; package:Name-v0 imports the package. Unset: the data's own.
        use_env: False scores by fitted Q evaluation, even where the data names an environment.
        columns: A table's column or columns for a role, where they are not found by name; null for none. The roles
            are episode, step, observation, action, reward, terminal, timeout, done, next_observation, mask, split,
            propensity, outcome, id, and candidate: the actions of your own rule, which is scored as a baseline.
        history_length: The steps in a state, at most 32: the current observation, and earlier ones of its episode
            with their actions.
        time_format: A strptime format, where a table's steps are ordered by times.
        encoding: The encoding of text files, such as cp1250. Unset: it is detected.
        decimal: The decimal mark of text tables, a point or a comma. Unset: the one that the file's numbers show.
        action_type: auto takes whole numbers or words as discrete, and several such columns as the parts of one
            action. no_parts is auto, but takes several columns as continuous.
        exact_actions: Words that differ only in case or spacing, such as Bxc3 and bxc3, are different actions.
        exact_categories: The same for the categories of raw columns, such as the genotypes AA and Aa.
        trust_columns: In a one-step log, vouch that all observations were known before the decision and that the
            propensities are right, so that the run does not ask.
        done_means: What ends an episode in a log whose only flag is done. auto is terminal, but a timeout where the
            episodes' lengths show a time limit.
        action_range: The bounds of continuous actions. Unset: the environment's, the file's, or the training rows'.
        val_episodes: Episodes played in the environment for each validation.
        test_episodes: Episodes played for the test, on other seeds.
        estimate_gamma: The discount of fitted Q evaluation.
        generated_steps: The length of the random play.
        val_fraction: The share of steps, in whole episodes, that is held out for validation.
        test_fraction: The share of steps, in whole episodes, that is scored once.
        batch_size: Transitions in one process's batch.
        seed: Seeds the random play, the splits and the order. Unset: the run's seed.
    """

    cloning_epochs = 25
    compared_metrics = wording.COMPARED_METRICS

    def __init__(
        self,
        path: str | None = None,
        *,
        one_step: bool = False,
        raw_columns: bool = False,
        env_id: str | None = None,
        use_env: bool = True,
        columns: dict[str, str | list[str] | None] | None = None,
        history_length: int = 1,
        time_format: str | None = None,
        encoding: str | None = None,
        decimal: str | None = None,
        action_type: ActionType = "auto",
        exact_actions: bool = False,
        exact_categories: bool = False,
        trust_columns: bool = False,
        done_means: DoneMeans = "auto",
        action_range: tuple[float, float] | None = None,
        val_episodes: int = 20,
        test_episodes: int = 100,
        estimate_gamma: float = 0.99,
        generated_steps: int = 100_000,
        val_fraction: float = 0.1,
        test_fraction: float = 0.1,
        batch_size: int = 256,
        seed: int | None = None,
    ) -> None:
        require_one_path(path)
        super().__init__(batch_size, val_fraction, test_fraction, seed, encoding)
        self.remember_arguments()
        self.path = path
        self.actions_shape_the_future = not one_step
        self.settings = LogSettings(
            path=path,
            file_options=replace(self.file_options, decimal=decimal),
            one_step=one_step,
            raw_columns=one_step or raw_columns,
            env_id=env_id,
            use_env=use_env,
            columns=columns or {},
            history_length=history_length,
            time_format=time_format,
            action_type=action_type,
            exact_actions=exact_actions,
            exact_categories=exact_categories,
            trust_columns=trust_columns,
            done_means=done_means,
            action_range=action_range,
            val_episodes=val_episodes,
            test_episodes=test_episodes,
            estimate_gamma=estimate_gamma,
            generated_steps=generated_steps,
            seed=self.seed,
        )

    def make_splits(self, holdout: Holdout) -> LogSplits:
        """Split the log by whole episodes."""
        return LogSplits(self.settings, holdout, self.trained_schema)

    @property
    def monitor(self) -> str:
        """The return, measured where that is possible and else estimated."""
        return self.splits.scorer.monitor

    def is_scored(self, split: str) -> bool:
        """Whether a split can be evaluated. An environment needs no held-out episodes."""
        return self.splits.is_scored(split)

    def evaluate(self, split: str, policy: Act, baselines: dict[str, Act], share: float = 1.0) -> Evaluation:
        """Play in the environment, or else estimate the return."""
        return self.splits.scorer.evaluate(split, policy, baselines, share)

    def choose(self, policies: Sequence[Act], share: float = 1.0) -> int:
        """Choose on the validation split, allowing for the error of each score."""
        return self.splits.scorer.choose(policies, share)

    def decide(self, policy: TrainedPolicy) -> pd.DataFrame:
        """Choose an action for each row."""
        return self.splits.decide(policy)

    def begin_training(self) -> None:
        """Let an earlier run's policy learn the actions that its own log lacked, and warn of those that none has."""
        schema = self.splits.schema_after_training()
        if schema != self.splits.schema:
            self.trained_schema = schema
        for warning in wording.action_warnings(schema.spaces):
            self.warnings.add(warning)

    def headline(self, outcome: Outcome) -> str:
        """Compare the policy's return with that of the log."""
        return wording.headline(outcome, one_step=self.settings.one_step) or super().headline(outcome)

    def remarks(self, outcome: Outcome) -> list[str]:
        """Say whether the test's score is measured or estimated."""
        return wording.remarks(outcome)

    def state_dict(self) -> Json:
        """Store the spaces and the columns, so that a trained policy reads any later log in the same way."""
        return self.splits.schema.as_dict()

    def load_state_dict(self, state_dict: Json) -> None:
        """Adopt a trained policy's way of reading logs."""
        schema = LogSchema.from_dict(state_dict)
        require(
            bool(schema.raw_columns) == self.settings.raw_columns,
            "data.one_step and data.raw_columns must be as the policy was trained with them.",
        )
        length = schema.spaces.history_length
        require(length == self.settings.history_length, f"The policy was trained with data.history_length={length}.")
        self.trained_schema = schema
