from unittest.mock import Mock

import pytest

from fleettune.cluster.ledger.memory import MemoryLedger
from fleettune.core.bench.refusal import Refusal
from fleettune.driver.bench.archive import cached_places, list_reports
from fleettune.driver.bench.fleet_health import fleet_health
from fleettune.driver.bench.importing import import_files
from support.bench_reports import DAY, l4, measured, store_job
from support.llama_bench import CPU_LOG
from support.shared import shared_data


class Nights:
    def __init__(self):
        self.now = 1000 * DAY
        self.ledger = MemoryLedger(clock=lambda: self.now)

    def run(self, speeds, extra=(), days=1, **job):
        self.now += days * DAY
        reports = [measured(l4(number), speed, self.now) for number, speed in enumerate(speeds)]
        store_job(self.ledger, reports + [report(self.now) for report in extra], **job)
        return self

    def flags(self):
        return {d.device_id: d.flags for d in fleet_health(self.ledger, now=self.now).devices if d.flags}


def test_the_public_fleet():
    ledger = MemoryLedger()
    import_files(ledger, [shared_data("llama-bench/fleet_llama7b")])
    health = fleet_health(ledger)
    assert len(health.devices) == 35
    flagged = [(device.name, device.flags, device.off) for device in health.devices if device.flags]
    assert flagged == [("Tesla T4", ["slower_group"], True)] * 5 + [("NVIDIA L40S", ["fast"], False)]
    (split,) = [c for group in health.groups for c in group.comparisons if c.split]
    assert split.clusters[1].median / split.clusters[0].median == pytest.approx(0.8, abs=0.02)


@pytest.mark.parametrize(
    ("speeds", "flags"),
    [
        ([50, 51, 52, 49], {}),
        ([50, 51, 52, 40], {"GPU-3": ["slow"]}),
        ([50, 40], {"GPU-1": ["slower_group"]}),
        ([70, 50, 50, 40, 40], {"GPU-0": ["fast"], "GPU-3": ["slower_group"], "GPU-4": ["slower_group"]}),
        ([50, 50, 50, 50, 47, 44], {"GPU-5": ["slow"]}),
    ],
)
def test_against_peers(speeds, flags):
    assert Nights().run(speeds).flags() == flags


def test_other_builds_flags_and_sizes_of_card_are_not_peers():
    others = [
        lambda at: measured(l4(5), 30, at, build_commit="other"),
        lambda at: measured(l4(6), 30, at, flash_attn=True),
        lambda at: measured(l4(7, memory_gib=12), 30, at),
    ]
    assert Nights().run([50, 50, 50], others).flags() == {}


def test_a_slow_device_is_shown_with_the_setting_that_sets_it_apart():
    nights = Nights().run([50, 50, 50], [lambda at: measured(l4(9, power_limit_w=40), 40, at)])
    assert "power limit is 40" in fleet_health(nights.ledger, now=nights.now).devices[0].findings[0].text


def test_a_whole_fleet_that_slows_down_is_caught_by_its_history():
    nights = Nights().run([50, 50]).run([50, 50]).run([42, 42])
    assert nights.flags() == {"GPU-0": ["regressed"], "GPU-1": ["regressed"]}
    assert nights.run([50, 50]).flags() == {}


def test_a_fallback_is_flagged_and_never_compared_or_cached():
    nights = Nights().run([50, 50], [lambda at: measured(l4(9), 5, at, CPU_LOG)])
    assert nights.flags() == {"GPU-9": ["fell_back"]}
    assert len(cached_places(nights.ledger, since=0)) == 2


def test_stale_vanished_and_failing_devices():
    nights = Nights().run([50] * 5)
    refusals = [
        (l4(1), Refusal(code="DEADLINE", message="busy")),
        (l4(2), Refusal(code="TIMEOUT", message="hung")),
    ]
    seen = ["GPU-0", "GPU-1", "GPU-2", "GPU-3"]
    assert nights.run([50], refusals=refusals, seen=seen).flags() == {
        "GPU-2": ["failed"],
        "GPU-4": ["vanished"],
    }
    assert nights.run([50] * 3, days=10, seen=seen).flags() == {"GPU-3": ["stale"], "GPU-4": ["vanished"]}
    assert nights.run([50] * 4, days=30).flags() == {}


def test_a_model_that_fails_on_one_device_blames_it_and_one_that_runs_nowhere_does_not():
    crash, small = Refusal(code="FAILED", message="crashed"), {"model_filename": "small.gguf"}
    both_run_it = [lambda at: measured(l4(0), 70, at, **small), lambda at: measured(l4(1), 70, at, **small)]
    assert Nights().run([50], both_run_it, refusals=[(l4(1), crash)]).flags() == {"GPU-1": ["failed"]}
    assert Nights().run([], both_run_it, refusals=[(l4(0), crash), (l4(1), crash)]).flags() == {}


def test_a_device_that_has_never_been_free_is_unmeasured():
    busy = Refusal(code="DEADLINE", message="held by chat")
    assert Nights().run([50], refusals=[(l4(1), busy)]).flags() == {"GPU-1": ["unmeasured"]}


def test_a_run_on_another_cluster_makes_nothing_vanish():
    assert Nights().run([50, 50]).run([50], cluster="laptop").flags() == {}


def test_look_ups_read_the_reports_of_recent_runs_only():
    nights = Nights()
    for _ in range(40):
        nights.run([50, 50])
    ledger = Mock(wraps=nights.ledger)
    assert [report.at for report in list_reports(ledger, device="gpu-1", limit=2)] == [
        nights.now,
        nights.now - DAY,
    ]
    assert (ledger.rows.call_count, ledger.entries.call_count) == (2, 2)
    assert len(cached_places(ledger, since=nights.now - DAY / 2)) == 2
    assert ledger.rows.call_count == 3
    assert len(fleet_health(ledger, now=nights.now).devices) == 2
    assert ledger.entries.call_count == 3
