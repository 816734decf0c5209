"""What differs from engine to engine on a node."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ...core.engines.spec import EngineKind


@dataclass(frozen=True)
class Launcher:
    help_arguments: tuple[tuple[str, ...], ...] = (("--help",),)
    """Tried in turn."""
    version_arguments: tuple[str, ...] = ("--version",)
    version_pattern: str = r"(?m)^(?:\w+ version:? )?v?(\d+\.\d+\S*)\s*$"
    version_path: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    """The study's own `env` overrides these."""
    key_variable: str | None = None
    """Where this is set, the server asks clients for it."""
    kv_patterns: tuple[str, ...] = ()
    """Find the cache's capacity in tokens, on the metrics page or in the log."""


_VLLM = Launcher(
    help_arguments=(("serve", "--help=all"), ("serve", "--help")),
    version_path="/version",
    # Without an address of its own, vLLM looks for a route to the internet in order to learn one.
    env={"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"},
    key_variable="VLLM_API_KEY",
    kv_patterns=(r'kv_cache_size_tokens="(\d+)"', r"KV cache size: ([\d,]+) tokens"),
)

LAUNCHERS: dict[EngineKind, Launcher] = {
    "vllm": _VLLM,
    "simulated": _VLLM,
    "sglang": Launcher(
        help_arguments=(("serve", "--help"),),
        version_arguments=("version",),
        env={"SGLANG_HOST_IP": "127.0.0.1"},
        kv_patterns=(r"max_total_num_tokens=(\d+)",),
    ),
    "llama-server": Launcher(
        version_pattern=r"version: (.+)", key_variable="LLAMA_API_KEY", kv_patterns=(r"n_ctx += (\d+)",)
    ),
    "command": Launcher(key_variable="OPENAI_API_KEY"),
}
