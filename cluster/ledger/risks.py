"""Settings and states of a Redis server under which it can lose runs."""

from typing import Any

import redis

from ...core.ledger import LedgerRisk

_FULL_SHARE = 0.9


def find_risks(client: Any) -> list[LedgerRisk]:
    info = client.info()
    try:
        fsync = client.config_get("appendfsync").get("appendfsync")
    except redis.ResponseError:  # Hosted servers often hide CONFIG.
        fsync = None
    limit, policy = info.get("maxmemory", 0), info.get("maxmemory_policy", "")
    checks = (
        (
            not info.get("aof_enabled"),
            "Persistence is off (appendonly no): a restart loses everything since the last snapshot.",
            "Set `appendonly yes` and `appendfsync always` on the server.",
        ),
        (
            info.get("aof_enabled") and fsync in ("everysec", "no"),
            f"Writes are not synced at once (appendfsync {fsync}): a power cut loses the latest events.",
            "Set `appendfsync always` on the server.",
        ),
        (
            # The volatile policies take only keys that expire, and a run's never do.
            limit and policy.startswith("allkeys"),
            f"Keys can be evicted (maxmemory-policy {policy}): runs vanish when memory fills.",
            "Set `maxmemory-policy noeviction` on the server.",
        ),
        (
            limit and info.get("used_memory", 0) > _FULL_SHARE * limit,
            f"The server has used over {_FULL_SHARE:.0%} of its maxmemory.",
            "Raise maxmemory, or run `fleettune ledger delete --older-than 90d`.",
        ),
        (
            "err" in (info.get("aof_last_write_status"), info.get("rdb_last_bgsave_status")),
            "The server's last write to disk failed.",
            "Make room on its disk, and read its log.",
        ),
        (
            info.get("role") == "slave",
            "The server is a replica, which takes no writes.",
            "Give the primary's URL.",
        ),
    )
    return [LedgerRisk(problem=problem, fix=fix) for found, problem, fix in checks if found]
