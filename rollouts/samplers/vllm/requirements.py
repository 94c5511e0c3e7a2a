"""What a run needs of a server, and what of a model so that a server can hold it."""

import asyncio
import dataclasses
import os
import shlex
from dataclasses import dataclass
from functools import cached_property

from safetensors import SafetensorError

from litpolicy.errors import brief, listing, require
from litpolicy.lm.hub.fingerprints import stored_fingerprint
from litpolicy.lm.hub.location import Location
from litpolicy.lm.hub.lora import DEFAULT_RANK, WITHOUT_EXPERTS, lora_settings
from litpolicy.lm.memory.estimate import empty_model
from litpolicy.lm.model import LanguageModel
from litpolicy.runtime.machine.connection import Connection, UnsuitableError, reading
from litpolicy.runtime.types import Json

from . import probe

MODE = "processed_logprobs"
LORA_VARIABLE = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # that --max-lora-rank takes
# The settings of an adapter that vLLM honours, or that change nothing that it computes. It ignores unknown ones.
PLAIN_LORA = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "lora_dropout", "fan_in_fan_out"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("task_type", "peft_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "eva_config", "runtime_config"),
}
PLAIN_STARTS = (True, False, "gaussian", "orthogonal", "eva")  # the others change the base's weights


@dataclass(frozen=True)
class ServerFacts:
    """What a server says of itself."""

    instance: str  # differs between any two processes
    names: list[str]  # that requests may call its model by
    files: str  # the folder or the Hub id that it started from
    has_revision: bool
    mode: str
    max_length: int
    is_in_fp32: bool
    is_quantised: bool
    takes_seeds: bool  # on a CPU, vLLM 0.32 crashes on a seeded request whose prompt it reads in chunks
    replicas: int
    max_rank: int  # 0 if it cannot be given adapters

    @classmethod
    async def of(cls, connection: Connection) -> "ServerFacts":
        """Ask a server."""
        models = await connection.get("/v1/models")
        info = await connection.get("/server_info?config_format=json")
        with reading("/server_info"):
            config = info["vllm_config"]
            model, parallel, lora = config["model_config"], config["parallel_config"], config["lora_config"]
            first, *others = (str(card["id"]) for card in models["data"] if not card["parent"])
            is_on_cpu = config["device_config"]["device"] == "cpu"
            return cls(
                instance=str(config["instance_id"]),
                names=[first, *others],
                files=str(model["model"]),
                has_revision=model["revision"] not in (None, "main"),
                mode=str(model["logprobs_mode"]),
                max_length=int(model["max_model_len"]),
                is_in_fp32=model["dtype"] == "torch.float32",
                is_quantised=model["quantization"] is not None,
                takes_seeds=not (is_on_cpu and config["scheduler_config"]["enable_chunked_prefill"]),
                replicas=max(int(parallel["data_parallel_size"]), int(parallel.get("_api_process_count", 1))),
                max_rank=int(lora["max_lora_rank"]) if lora and info["vllm_env"].get(LORA_VARIABLE) else 0,
            )


class Requirements:
    """Says whether a server suits a model, from the model's small files.

    Args:
        longest: The most tokens in a prompt with its answer, as far as that is known.

    Attributes:
        probe_ids: The tokens of the text that each server scores.
    """

    def __init__(self, lm: LanguageModel, longest: int = 0) -> None:
        self._lm = lm
        self.probe_ids = probe.probe_ids(lm)
        self._longest = max(longest, len(self.probe_ids) + 1)
        self._rank = 0
        require(not lm.is_from_scratch, "No server has a model that starts from nothing. Set model.vllm_url to null.")
        if lm.settings.lora is not None:
            settings = lm.source.adapter_settings or lora_settings(lm.settings.lora)
            _require_plain_lora(settings)
            self._rank = max([settings.get("r", DEFAULT_RANK), *(settings.get("rank_pattern") or {}).values()])

    @property
    def command(self) -> str:
        """The line that starts a server that suits."""
        source = self._lm.source
        variables = ["VLLM_SERVER_DEV_MODE=1"]
        flags = ["--host", "127.0.0.1", "--logprobs-mode", MODE, "--generation-config", "vllm"]
        if source.weights.commit and (self._lm.settings.revision or source.adapter):
            flags += "--revision", source.weights.commit
        if source.trust_remote_code:
            flags.append("--trust-remote-code")
        if self._rank:
            variables.append(f"{LORA_VARIABLE}=1")
            flags += "--enable-lora", "--max-lora-rank", str(next((r for r in RANKS if r >= self._rank), self._rank))
        return " ".join([*variables, shlex.join(["vllm", "serve", source.base, *flags])])

    def tolerance(self, facts: ServerFacts) -> float:
        """Return how far a server's log-probabilities may be from ours, as a share of their size."""
        if facts.is_quantised or self._lm.is_in_4_bits:
            return probe.QUANTISED
        return probe.IN_FP32 if facts.is_in_fp32 and self._lm.computes_in_fp32 else probe.IN_16_BITS

    async def inspect(self, connection: Connection) -> ServerFacts:
        """Refuse a server that cannot suit, without changing anything on it."""
        facts = await ServerFacts.of(connection)
        if facts.mode != MODE:
            raise UnsuitableError(f"reports {brief(facts.mode, 30)}, which are not what it draws from")
        if facts.replicas > 1:
            raise UnsuitableError(
                f"has {facts.replicas} replicas, which new weights might not all reach. Leave out "
                "--data-parallel-size and --api-server-count, and list one server for each replica"
            )
        if facts.max_rank < self._rank:
            limit = f"only up to rank {facts.max_rank}" if facts.max_rank else "only when it starts, or not at all"
            raise UnsuitableError(f"takes adapters {limit}")
        require_room(facts, self._longest)
        await self._require_vocabulary(connection, facts)
        if not await asyncio.to_thread(self._may_be_our_model, facts):
            hint = "" if os.path.isdir(facts.files) else ". If that is a copy of ours, give it our --served-model-name"
            raise UnsuitableError(f"serves another model, {brief(facts.files, 100)}{hint}")
        return facts

    async def _require_vocabulary(self, connection: Connection, facts: ServerFacts) -> None:
        reply = await connection.ask("/detokenize", {"model": facts.names[0], "tokens": self.probe_ids})
        with reading("/detokenize"):
            text = "".join(reply["prompt"].split())  # releases of transformers differ in spaces
        if text != self._probe_text:
            raise UnsuitableError(f"serves a model with another vocabulary, {brief(facts.files, 100)}")

    @cached_property
    def _probe_text(self) -> str:
        return "".join(self._lm.tokeniser.decode(self.probe_ids).split())

    def _may_be_our_model(self, facts: ServerFacts) -> bool:
        """Judge by the server's files where we can read them, and else by its names.

        Under an adapter, the probe is proof enough. All weights replace the server's, so the probe comes too late.
        """
        source = self._lm.source
        is_rounded = facts.is_quantised or source.is_quantised
        if facts.files == source.base or (self._rank and is_rounded):
            return True
        theirs = _fingerprint(facts.files) if os.path.isabs(facts.files) else None
        if theirs is not None:
            return theirs == source.base_fingerprint
        names = {facts.files, *facts.names}
        return bool(self._rank) or source.base in names or source.base in map(os.path.realpath, names)


def require_room(facts: ServerFacts, tokens: int) -> None:
    """Refuse a server that would cut off a sequence of this length."""
    if tokens > facts.max_length:
        raise UnsuitableError(
            f"takes {facts.max_length} tokens, and a prompt with its answer may have {tokens}. Raise its "
            "--max-model-len, or lower data.max_length or model.max_new_tokens"
        )


def require_adapter_on_modules(lm: LanguageModel) -> None:
    """Refuse an adapter on stacked experts. By family and release, vLLM applies one, ignores it or crashes on it."""
    if lm.settings.lora is not None:
        layers = empty_model(lm.source, lm.settings.lora, train_towers=lm.settings.train_towers).modules()
        require(
            not any(hasattr(layer, "parameter_name") for layer in layers),
            "vLLM cannot be given an adapter on experts or routers. Leave model.lora.target_modules unset and "
            f"{WITHOUT_EXPERTS}, train all weights, or set model.vllm_url to null.",
        )


def _require_plain_lora(settings: Json) -> None:
    from peft import LoraConfig

    defaults = dataclasses.asdict(LoraConfig())
    odd = [key for key, value in settings.items() if value and value != defaults.get(key, value)]
    if settings.get("init_lora_weights", True) in PLAIN_STARTS:
        odd = [key for key in odd if key != "init_lora_weights"]
    odd = [key for key in odd if key not in PLAIN_LORA]
    require(
        not odd,
        f"vLLM cannot run an adapter with {listing(odd)}. Leave that out of model.lora, train all weights, or set "
        "model.vllm_url to null.",
    )


def _fingerprint(folder: str) -> str | None:
    try:
        return stored_fingerprint(Location(folder, frozenset(os.listdir(folder))))
    except (OSError, ValueError, SafetensorError):
        return None
