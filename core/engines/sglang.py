"""SGLang, from its documentation. This description has not met a real server."""

from collections.abc import Iterator

from ..record import Config
from .description import Bounds, Ladders, count, doublings
from .failures import COMMON_FAILURES
from .metrics import MetricNames
from .refusals import OURS, SECRET, THE_MODEL, THE_REVISION, UNSEEN
from .sharded import Sharded

_CHUNK, _RUNNING = "chunked-prefill-size", "max-running-requests"


class Sglang(Sharded):
    program = ("sglang",)
    tp, dp, pp = "tp-size", "dp-size", "pp-size"
    context, memory_share = "context-length", "mem-fraction-static"
    needs_whole_context = False
    aliases = {
        **dict.fromkeys(("tp", "tensor-parallel-size"), tp),
        **dict.fromkeys(("dp", "data-parallel-size"), dp),
        **dict.fromkeys(("pp", "pipeline-parallel-size"), pp),
        **dict.fromkeys(("ep", "expert-parallel-size"), "ep-size"),
    }
    refused = {
        **dict.fromkeys(("host", "port", "served-model-name"), OURS),
        **dict.fromkeys(("model", "model-path"), THE_MODEL),
        "api-key": SECRET,
        "revision": THE_REVISION,
        "config": UNSEEN,
    }
    known_roles = {
        tp: "tensor_parallel",
        dp: "data_parallel",
        pp: "pipeline_parallel",
        "ep-size": "expert_parallel",
        _CHUNK: "token_budget",
        _RUNNING: "concurrency",
        memory_share: "memory",
        "disable-radix-cache": "prefix_cache",
        "attention-backend": "kernel",
        "kv-cache-dtype": "precision",
        "quantization": "precision",
        "dtype": "precision",
    }
    bounds = {
        **dict.fromkeys((tp, dp, pp, "ep-size", _RUNNING, context), Bounds(1)),
        _CHUNK: Bounds(-1),
        memory_share: Bounds(0.001, 1),
    }
    failures = (
        ("config", "is greater than the derived context_length"),
        ("memory", "Not enough memory"),
        ("node", "The memory capacity is unbalanced"),
        *COMMON_FAILURES,
    )
    metrics = MetricNames(
        queue_s=("sglang:queue_time_seconds",),
        waiting=("sglang:num_queue_reqs",),
        running=("sglang:num_running_reqs",),
        kv_use=("sglang:token_usage",),
        prefix_hits=("sglang:cached_tokens_total",),
        prefix_queries=("sglang:prompt_tokens_total",),
    )
    cache_patterns = (r"max_total_num_tokens=(\d+)",)
    log_values = {
        _CHUNK: r"chunked_prefill_size=(\d+)",
        _RUNNING: r"max_running_requests=(\d+)",
        context: r"context_len=(\d+)",
    }

    def own_defaults(self) -> Config:
        """SGLang works out its batch limits and memory share at launch, so they have none here."""
        defaults: Config = dict.fromkeys((self.tp, self.dp, self.pp, "ep-size"), 1)
        defaults |= {"disable-radix-cache": False, "kv-cache-dtype": "auto"}
        return defaults | ({self.context: self.facts.shape.max_positions} if self.facts.shape else {})

    def ladders(self) -> Ladders:
        shape = self.facts.shape
        return {
            **self.topology_ladders(),
            "ep-size": doublings(1, self.max_gpus) if shape and shape.experts else (),
            _CHUNK: doublings(1024, 32768),
            _RUNNING: doublings(16, 1024),
            self.memory_share: (0.8, 0.85, 0.9),
            "kv-cache-dtype": ("auto", "fp8_e5m2"),
        }

    def gpus(self, config: Config) -> int:
        # With DP attention the replicas lie inside the TP group.
        return super().gpus(config | {self.dp: 1} if config.get("enable-dp-attention") else config)

    def objections(self, config: Config, filled: Config) -> Iterator[str]:
        if count(filled, self.tp) % count(filled, "ep-size"):
            yield f"ep-size {filled['ep-size']} does not divide {self.tp} {filled[self.tp]}"
        yield from super().objections(config, filled)

    def switch(self, flag: str, on: bool) -> list[str]:
        return [f"--{flag}"] if on else []

    def argv(self, config: Config) -> list[str]:
        model = self.facts.model_path or self.study.model
        flags = self.arguments({"enable-metrics": True, **config})
        return [
            *(self.facts.program or self.program),
            "serve",
            "--model-path",
            model,
            *self.pinned_revision(),
            *flags,
        ]
