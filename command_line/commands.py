"""The commands that take a config: LightningCLI in subclass mode, from the arguments to a `Job`."""

import copy
import pkgutil
import re
import sys
from collections.abc import Collection
from contextlib import redirect_stdout
from pathlib import Path

import yaml
from jsonargparse import Namespace
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser

from litpolicy.callbacks import Checkpoints, EarlyStopping, Export
from litpolicy.callbacks.run.folder import Runs, explaining_disk_errors
from litpolicy.callbacks.run.processes import failing_together, refusing_exits
from litpolicy.datamodules.base import Data
from litpolicy.datamodules.text_rows import TextRows
from litpolicy.errors import UsageError, brief, require
from litpolicy.lightning_modules.core.algorithm import Algorithm
from litpolicy.rollouts.user_code.importing import search_in
from litpolicy.runtime.internals.lightning_internals import CommandsCLI
from litpolicy.runtime.machine.cores import keep_to_cpu_quota
from litpolicy.runtime.storage.formats import VERSIONS
from litpolicy.runtime.storage.secrets import known_keys, usable
from litpolicy.runtime.types import Json

from .arguments import Prepared, prepare
from .chat import CHAT_TRAINER, chat
from .configs import SHIPPED
from .export import LOADING_TRAINER, export
from .job import Job
from .parsing.jsonargparse_internals import leaving_entries_alone
from .parsing.parser import Parser
from .trainer import TRAINER_DEFAULTS, make_trainer, prepare_for_loggers
from .usage import ABOUT, CONFIG_COMMANDS, EXAMPLES

# The flags that only some commands take, which a run's config does not store, and what another command says of them.
COMMAND_FLAGS = {
    "rows": (("preview",), "--rows chooses what preview shows."),
    "samples": (("predict",), "--samples is how many answers predict writes for each row."),
    "temperature": (("predict", "chat"), "--temperature is for predict and chat; training has model.temperature."),
}


class Commands(CommandsCLI):
    """Parses the arguments and runs the command."""

    model: Algorithm
    datamodule: Data

    @leaving_entries_alone()
    def __init__(self, arguments: list[str]) -> None:
        with redirect_stdout(sys.stderr if "chat" in arguments[:1] else sys.stdout):  # chat prints only answers there
            prepared = prepare(arguments, CONFIG_COMMANDS)
        self._configs = prepared.configs
        named = {name: about for name, about in CONFIG_COMMANDS.items() if name in arguments[:1]}
        self.commands = named or CONFIG_COMMANDS  # each command's parser takes time to make
        _extend_import_path(prepared)
        super().__init__(
            Algorithm,
            Data,
            args=prepared.arguments,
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

    # Parsing

    def command_parser(self, name: str) -> LightningArgumentParser:
        """Make the empty parser of a command, with our own help."""
        return self.init_parser(description=CONFIG_COMMANDS[name], epilog=EXAMPLES, usage=f"litpolicy {name} [options]")

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """Add the keys beside `model`, `data` and `trainer`."""
        add = parser.add_argument
        add("--name", type=str | None, help="The run's name. Unset: the config file's.")
        add(
            "--ckpt_path",
            type=str | None,
            help="A checkpoint file, or `last` or `best` of the newest run of this name.",
        )
        add(
            "--output",
            type=str | None,
            help="Where predict writes, and where validate and test write one line for each scored row: a .jsonl, "
            ".csv or .parquet file. For export, a folder.",
        )
        add(
            "--rows",
            type=list[int] | None,
            help="The rows that preview shows, counted from 0 in the file, as in [0,7].",
        )
        add(
            "--samples",
            type=int | None,
            help="How many sampled answers predict writes for each row. Unset: it writes the greedy one.",
        )
        add(
            "--temperature",
            type=float | None,
            help="The temperature at which predict and chat sample. Unset: chat is greedy, and the samples of predict "
            "have model.temperature, or else 1.",
        )
        add("--format_version", type=int, default=VERSIONS["config"], help="The version of the config's format.")
        add(
            "--split_version",
            type=int,
            default=VERSIONS["splits"],
            help="The version of the rule that splits text rows. A stored run keeps its own.",
        )
        add(
            "--working_folder",
            type=str | None,
            help="Where a run was started, as its config.yaml records. Its relative paths are meant from there.",
        )
        parser.add_lightning_class_args(EarlyStopping, "early_stopping")
        parser.add_lightning_class_args(Checkpoints, "checkpoints")
        parser.add_lightning_class_args(Export, "export")

    # Making the objects

    def instantiate_classes(self) -> None:
        """Name the run, and make its objects. The config keeps each `${env:NAME}` as it is written."""
        settings = self.config[self.subcommand]
        settings.name = settings.name or self._default_name()
        require(not re.search(r"[/\\]|^\.+$", settings.name), f"name: '{settings.name}' must be a plain folder name.")
        if self.subcommand == "export":
            vars(settings.trainer).update(LOADING_TRAINER)
        elif self.subcommand == "chat":
            vars(settings.trainer).update(CHAT_TRAINER)
        if settings.trainer.logger:
            prepare_for_loggers()
        written = self.config
        self.config = written.clone()
        _read_variables(self.config[self.subcommand])
        try:
            super().instantiate_classes()
        except ValueError as error:
            raise _usage_error_behind(error) or error from None
        finally:
            self.config = written
        if isinstance(self.datamodule, TextRows):
            self.datamodule.split_version = settings.split_version

    def _default_name(self) -> str:
        """Name a run after its first config file, or else after its algorithm."""
        if self._configs:
            return self._configs[0].stem
        class_path: str = self.config[self.subcommand].model.class_path
        return class_path.rpartition(".")[2].lower()

    def instantiate_trainer(self, **kwargs: object) -> Trainer:
        """Make a stock Trainer with the shared callbacks."""
        objects = self.config_init[self.subcommand]
        trainer = make_trainer(dict(objects.trainer), objects.checkpoints, self.model.preferred_precision)
        keep_to_cpu_quota(trainer.num_devices)
        return trainer

    def _job(self) -> Job:
        settings = self.config[self.subcommand]
        objects = self.config_init[self.subcommand]
        root = Path(settings.trainer.default_root_dir or "runs").expanduser()
        if settings.model.get("init_args.max_staleness"):  # a reward may change the working folder beside training
            root = root.absolute()
        return Job(
            trainer=self.trainer,
            model=self.model,
            data=self.datamodule,
            early_stopping=objects.early_stopping,
            export=objects.export,
            config=self._resolved_config(),
            runs=Runs(root / settings.name, self._configs),
            ckpt_path=settings.ckpt_path,
            output=settings.output,
        )

    def _fold_job(self, changes: Json) -> Job:
        """Make a job of new objects, with some data settings changed and without an upload."""
        fold = copy.copy(self)
        fold.config = self.config.clone()
        vars(fold.config.fit.data.init_args).update(changes)
        fold.config.fit.export.repo_id = None
        fold.instantiate_classes()
        return fold._job()

    def _resolved_config(self) -> Json:
        command = str(self.subcommand)
        config: Json = yaml.safe_load(self.parser_of(command).dump(self.config[command], skip_none=False))
        for key in ("ckpt_path", "output", *COMMAND_FLAGS):  # running the config again starts afresh
            del config[key]
        del config["working_folder"]  # only config.yaml has it
        return {key: config[key] for key in ("format_version", "name", *config)}

    # Running

    def run_command(self, name: str) -> None:
        """Start any further processes, and run the command on all of them."""
        trainer = self.trainer
        flags = self.config[name]
        for flag, (commands, meaning) in COMMAND_FLAGS.items():
            require(flags[flag] is None or name in commands, f"{meaning} Leave it out of {name}.")
        self.model.check(trainer, self.datamodule)
        launcher = trainer.strategy.launcher
        if launcher is not None:  # start them now: they must agree on the run folder
            launcher.launch(trainer.strategy.setup_environment, trainer=trainer)
        job = self._job()
        is_mistake = False
        try:
            with failing_together(trainer, self.model.warnings), explaining_disk_errors(), refusing_exits():
                if name == "fit":
                    job.fit(self._fold_job)
                elif name == "preview":
                    job.preview(flags.rows)
                elif name == "export":
                    export(job)
                elif name == "predict":
                    job.predict(flags.samples, flags.temperature)
                elif name == "chat":
                    chat(job, flags.temperature)
                else:
                    job.score("val" if name == "validate" else "test")
        except UsageError:
            is_mistake = True
            raise
        except MisconfigurationException as error:
            is_mistake = True
            raise UsageError(f"trainer: {brief(error, 400)}") from error
        finally:
            job.runs.release(discard=is_mistake and trainer.global_step == 0)


def _extend_import_path(prepared: Prepared) -> None:
    """Let `--model mine.Mine` find mine.py: where a stored run was started, here, or beside a config."""
    search_in(Path.cwd())
    for folder in prepared.starting_folders:
        search_in(folder)
    beside = [str(file.parent.absolute()) for file in prepared.configs if file.parent != SHIPPED]
    sys.path += [folder for folder in beside if folder not in sys.path]


def _read_variables(settings: Namespace) -> None:
    """Read each `${env:NAME}` in the arguments of the classes that the parser makes. Our own keys take none."""
    for key, value in vars(settings.trainer).items():
        for entry in value if isinstance(value, list) else [value]:
            _read_variables_of(f"trainer.{key}", entry, ())
    for section in ("model", "data"):
        _read_variables_of(section, settings[section], known_keys(pkgutil.resolve_name(settings[section].class_path)))


def _read_variables_of(key: str, entry: object, known: Collection[str]) -> None:
    if isinstance(entry, Namespace):
        for arguments in (vars(entry.get("init_args") or Namespace()), entry.get("dict_kwargs") or {}):
            arguments.update(usable(key, {name: value for name, value in arguments.items() if name not in known}))


def _usage_error_behind(error: BaseException | None) -> UsageError | None:
    """Find the error that a constructor raised, which the parser has wrapped."""
    while error is not None and not isinstance(error, UsageError):
        error = error.__cause__ or error.__context__
    return error
