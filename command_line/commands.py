"""`fit`, `validate`, `test` and `predict`: LightningCLI in subclass mode, with a run folder."""

import copy
import os
import re
import shlex
import sys
from pathlib import Path
from typing import Any

import yaml
from lightning.fabric.plugins import ClusterEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from litpolicy.callbacks import Checkpoints, EarlyStopping, Export, Predictions, Report
from litpolicy.callbacks.loggers.tensorboard import RunLogger
from litpolicy.callbacks.progress import Progress
from litpolicy.callbacks.reporting.headline import headline
from litpolicy.callbacks.reporting.summary import summary, where_to_look
from litpolicy.callbacks.run.checkpoint_files import LAST, read_checkpoint
from litpolicy.callbacks.run.folder import Runs, explaining_disk_errors, is_trial, on_main_process
from litpolicy.callbacks.run.processes import (
    announce_automatic_devices,
    environment_without_srun,
    failing_together,
    launched_shape,
    refusing_exits,
)
from litpolicy.callbacks.save_config import SaveConfig
from litpolicy.datamodules.base import Data
from litpolicy.errors import UsageError, brief, require
from litpolicy.lightning_modules.core.algorithm import Algorithm
from litpolicy.runtime.formats import VERSIONS, without_secrets
from litpolicy.runtime.messages import log

from .arguments import SHIPPED, Parser, prepare
from .run_paths import relocate, starting_folders

ABOUT = "Train a policy from demonstrations, rewards or logged decisions."
EXAMPLES = """examples:
  litpolicy fit --config iql.yaml                        train on a generated market
  litpolicy fit --config iql.yaml --data.path bars.csv   train on your own table
  litpolicy fit --config iql_logs.yaml --data.path log.h5 --data.env_id Pendulum-v1
  litpolicy fit --config sft.yaml --data TextData --data.path chat.jsonl
  litpolicy fit --config grpo.yaml --data TextData --data.path prompts.jsonl --model.rewards mine.py:reward
  litpolicy fit --config iql.yaml --ckpt_path last       continue the newest run, or start one
  litpolicy predict --config RUN/config.yaml --data.path new.csv --output actions.csv
  litpolicy fit --model.help IQL                         the keys of an algorithm
  litpolicy fit --data.help MarketData                   the keys of a data set
"""
COMMANDS = {
    "fit": "Train, keep the best weights, test them once and export them.",
    "validate": "Score a run's best weights on the validation split.",
    "test": "Score a run's best weights on the test split.",
    "predict": "Write a run's answer for each row of data.path.",
}
TRAINER_DEFAULTS = {"default_root_dir": "runs", "num_sanity_val_steps": 0, "enable_model_summary": False}


class Commands(LightningCLI):
    """Parses the arguments and runs the command."""

    model: Algorithm
    datamodule: Data

    def __init__(self, arguments: list[str]) -> None:
        arguments, self._contents = prepare(arguments or ["--help"])
        self._configs = list(self._contents)
        # So that `--model mine.Mine` finds mine.py: in the working folder, beside a config, or where its run started.
        folders = [Path(), *(config.parent for config in self._configs if config.parent != SHIPPED)]
        folders += [folder for config in self._contents.items() for folder in starting_folders(*config)]
        sys.path += [folder for folder in map(os.path.abspath, folders) if folder not in sys.path]
        super().__init__(
            Algorithm,
            Data,
            args=arguments,
            subclass_mode_model=True,
            subclass_mode_data=True,
            parser_class=Parser,
            parser_kwargs={"prog": "litpolicy", "description": ABOUT, "epilog": EXAMPLES},
            trainer_defaults=TRAINER_DEFAULTS,
            seed_everything_default=42,
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def _add_subcommands(self, parser: LightningArgumentParser, **kwargs: Any) -> None:
        """As Lightning's, but with our own help, and without the arguments that would do nothing or unpickle."""
        self._subcommand_parsers = {}
        subcommands = parser.add_subcommands()
        for name, description in COMMANDS.items():
            command = self.init_parser(description=description, epilog=EXAMPLES, usage=f"litpolicy {name} [options]")
            self._add_arguments(command)
            self._subcommand_parsers[name] = command
            subcommands.add_subcommand(name, command, help=description)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """The keys beside `model`, `data` and `trainer`."""
        add = parser.add_argument
        add("--name", type=str | None, help="The run's name. Unset: the config file's.")
        add(
            "--ckpt_path",
            type=str | None,
            help="A checkpoint file, or `last` or `best` of the newest run of this name.",
        )
        add("--output", type=str | None, help="Where predict writes: a .jsonl, .csv or .parquet file.")
        add("--format_version", type=int, default=VERSIONS["config"], help="The version of the config's format.")
        add(
            "--working_folder",
            type=str | None,
            help="Where a run was started, as its config.yaml records. Paths that are not here are looked for there.",
        )
        parser.add_lightning_class_args(EarlyStopping, "early_stopping")
        parser.add_lightning_class_args(Checkpoints, "checkpoints")
        parser.add_lightning_class_args(Export, "export")

    def _parse_ckpt_path(self) -> None:
        """Lightning would let a checkpoint's settings silently override the config and the flags."""

    def instantiate_classes(self) -> None:
        """Name the run, then make its objects."""
        self.settings = self.config[self.subcommand]
        model = self.settings.model.class_path.rpartition(".")[2].lower()
        name = self.settings.name = self.settings.name or (self._configs[0].stem if self._configs else model)
        require(not re.search(r"[/\\]|^\.+$", name), f"name: '{name}' must be a plain folder name.")
        for file, content in self._contents.items():
            relocate(self.settings, content, starting_folders(file, content | self._given_working_folder()))
        self._runs = Runs(Path(self.settings.trainer.default_root_dir or "runs").expanduser() / name, self._configs)
        try:
            super().instantiate_classes()
        except ValueError as error:
            cause: BaseException = error
            while not isinstance(cause, UsageError) and (deeper := cause.__cause__ or cause.__context__):
                cause = deeper  # the parser wraps what a constructor raises
            raise cause if isinstance(cause, UsageError) else error from None

    def _given_working_folder(self) -> dict[str, str]:
        return {"working_folder": self.settings.working_folder} if self.settings.working_folder else {}

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        """A stock Trainer with the shared callbacks."""
        config = dict(self._get(self.config_init, "trainer"))
        callbacks = []
        given = config.pop("callbacks") or []
        callbacks += given if isinstance(given, list) else [given]
        if config["enable_progress_bar"] is not False and not any(isinstance(c, ProgressBar) for c in callbacks):
            callbacks.append(Progress())
        if config["enable_checkpointing"] is not False:
            callbacks.append(self._get(self.config_init, "checkpoints"))
        if config["logger"] in (None, True):
            config["logger"] = False  # TensorBoard is added once the run folder is known
        if shape := launched_shape():
            for key, unset in (("devices", "auto"), ("num_nodes", 1)):
                given = config[key] = shape[key] if config[key] == unset else config[key]
                require(
                    not str(given).isdigit() or int(given) == shape[key],
                    f"trainer.{key}={given}, but the launcher's is {shape[key]}. Leave it out, or match them.",
                )
        plugins = config["plugins"] or []
        plugins = plugins if isinstance(plugins, list) else [plugins]
        own_environment = None
        if not any(isinstance(plugin, ClusterEnvironment) for plugin in plugins):
            own_environment = environment_without_srun(config["num_nodes"])
        if own_environment is not None:
            config["plugins"] = [*plugins, own_environment]
        try:
            if config["precision"] is None and not plugins:
                where = {"accelerator": config["accelerator"], "plugins": config["plugins"]}
                config["precision"] = self.model.preferred_precision(Trainer(barebones=True, devices=1, **where))
            return Trainer(callbacks=callbacks, **config)
        except (MisconfigurationException, ValueError, TypeError, ImportError) as error:
            raise UsageError(f"trainer: {brief(error, 300)}") from error

    def _run_subcommand(self, subcommand: str) -> None:
        strategy = self.trainer.strategy
        self.model.check(self.trainer, self.datamodule)
        require(
            getattr(strategy, "_start_method", "popen") == "popen",
            "Set trainer.strategy to ddp, not a spawn or fork form.",
        )
        if strategy.launcher is not None:  # start the other processes now: they must agree on the run folder
            strategy.launcher.launch(strategy.setup_environment, trainer=self.trainer)
        try:
            with failing_together(self.trainer, self.model.warnings), explaining_disk_errors(), refusing_exits():
                self._fit() if subcommand == "fit" else self._use(subcommand)
        except UsageError:
            self._runs.release(discard=self.trainer.global_step == 0)
            raise
        except MisconfigurationException as error:
            self._runs.release(discard=self.trainer.global_step == 0)
            raise UsageError(f"trainer: {brief(error, 400)}") from error
        finally:
            self._runs.release()

    def _fit(self) -> None:
        trainer = self.trainer
        model = self.model
        data = self.datamodule
        export: Export = self._get(self.config_init, "export")
        if self.settings.trainer.devices == "auto":
            announce_automatic_devices(trainer, model.warnings)
        data.prepare_data()
        data.setup("fit")
        export._check_access(trainer)
        export._upload_after_fit = False
        folder = None
        checkpoint = None
        if is_trial(trainer):
            require(
                self.settings.ckpt_path in (None, "last"), "trainer.fast_dev_run starts afresh: leave out --ckpt_path."
            )
        else:
            folder, checkpoint = on_main_process(trainer, lambda: self._runs.open(self.settings.ckpt_path))
            self._fit_earlier_folds(folder)
        self._train(folder, checkpoint)
        best = model.record.best_update
        log.info(f"\nTrained for {trainer.global_step:,} updates" + (f"; kept update {best:,}." if best else "."))
        log.info(summary(model.record.final_results(), ("val", "test")))
        log.info(headline(model.record.final_results()))
        if folder is not None:
            log.info(where_to_look(folder))
        export._upload()

    def _fit_earlier_folds(self, folder: Path) -> None:
        """Each is a whole run within the run's folder, so a relaunch goes on in the fold where it stopped."""
        for number, changes in enumerate(folds := self.datamodule.earlier_folds(), 1):
            log.info(f"Fold {number} of {len(folds) + 1}")
            fold = copy.copy(self)
            place = folder / f"fold_{number}"
            fold.config = self.config.clone()
            vars(fold.config.fit.data.init_args).update(changes)
            fold.config.fit.export.repo_id = None
            fold.instantiate_classes()
            last = place / "checkpoints" / LAST
            fold._train(place, last if fold.trainer.strategy.broadcast(last.is_file()) else None)
            self.datamodule.pool(fold.datamodule)
        if folds:
            log.info(f"Fold {len(folds) + 1} of {len(folds) + 1}")

    def _train(self, folder: Path | None, checkpoint: Path | None) -> None:
        trainer = self.trainer
        model = self.model
        data = self.datamodule
        config = self._resolved_config()
        self._add(
            self._get(self.config_init, "early_stopping"),
            self._get(self.config_init, "export"),
            report := Report(config),
        )
        if folder is not None:
            program = "python cli.py" if Path(sys.argv[0]).parts == ("cli.py",) else "litpolicy"
            report._command = f"{program} fit --config {shlex.quote(str(folder / 'config.yaml'))}"
            vars(trainer)["_default_root_dir"] = str(folder)
            self._add(SaveConfig(folder, config, Path.cwd()))
            if self.settings.trainer.logger is not False:
                trainer.loggers = [logger := RunLogger(folder), *trainer.loggers]
                if checkpoint is not None and trainer.is_global_zero:
                    logger.forget_after(read_checkpoint(checkpoint)["global_step"])
        trainer.fit(model, datamodule=data, ckpt_path=checkpoint, weights_only=True)
        if data.is_scored("test") and trainer.limit_test_batches:
            trainer.test(model, datamodule=data, verbose=False)

    def _use(self, command: str) -> None:
        """Validate, test or predict. None of them changes the run's report or export."""
        checkpoint = on_main_process(self.trainer, lambda: self._runs.weights(self.settings.ckpt_path))
        arguments: dict[str, Any] = {
            "model": self.model,
            "datamodule": self.datamodule,
            "ckpt_path": checkpoint,
            "weights_only": True,
        }
        if checkpoint is not None:
            log.info(f"Weights: {checkpoint}")
        elif name := self.settings.model.get("init_args.model_name_or_path"):
            log.warning(
                f"Warning: no run is selected, so this is the untrained starting model, {name}. For a run's weights, "
                "give its own RUN/config.yaml, or --ckpt_path best for the newest run of this name."
            )
        if command == "predict":
            run = checkpoint.parent.parent if checkpoint and checkpoint.parent.name == "checkpoints" else Path()
            self._add(Predictions(self.settings.output or run / "predictions.jsonl"))
            self.trainer.predict(return_predictions=False, **arguments)
            return
        split = "val" if command == "validate" else "test"
        getattr(self.trainer, command)(verbose=False, **arguments)
        require(self.model.record.results[split], f"There is no {split} split to score. Set data.{split}_fraction.")
        log.info(summary(self.model.record.results, (split,)))

    def _add(self, *callbacks: Callback) -> None:
        self.trainer.callbacks[:0] = callbacks  # type: ignore[attr-defined]

    def _resolved_config(self) -> dict[str, Any]:
        config: dict[str, Any] = yaml.safe_load(self._parser(self.subcommand).dump(self.settings, skip_none=False))
        del config["ckpt_path"], config["output"]  # running the config again starts afresh
        del config["working_folder"]  # only config.yaml has it: the report may be uploaded
        return dict(without_secrets({key: config[key] for key in ("format_version", "name", *config)}))
