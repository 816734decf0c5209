"""What the embedded ledger costs, beside the bare operations that it rests on.

Run: python benchmarks/ledger_costs.py
"""

import os
import statistics
import tempfile
import time
from pathlib import Path

from fleettune.cluster.ledger.connect import open_redis
from fleettune.cluster.ledger.transfer import dump_ledger, load_ledger

RUNS = 1000
EVENT = {"type": "probe", "text": "x" * 1000}
DETAILS = {"text": "x" * 300}
ROWS = os.urandom(20_000)


def median_ms(job, repeats=5):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def list_from_cold():
    with open_redis(None) as ledger:
        ledger.summaries()


def main(folder):
    os.environ["FLEETTUNE_HOME"] = str(folder / "first")
    print(f"start, list and stop, empty: {median_ms(list_from_cold):.0f} ms")
    with open_redis(None) as ledger, (folder / "plain").open("ab", buffering=0) as plain:
        writer = ledger.create("study", "appends")
        append_ms = median_ms(lambda: writer.append(EVENT, "running", DETAILS, ROWS), 200)
        sync_ms = median_ms(lambda: (plain.write(ROWS), os.fsync(plain.fileno())), 200)
        print(f"append with 20 kB of rows: {append_ms:.2f} ms, {append_ms / sync_ms:.1f}× a write and fsync")
        for number in range(RUNS - 1):
            writer = ledger.create("study", f"study{number}")
            for _ in range(5):
                writer.append(EVENT, "done", DETAILS, ROWS)
            writer.close()
        all_ms = median_ms(ledger.summaries)
        each_ms = median_ms(lambda: [ledger.summary(name) for name in ledger.names()])
        print(f"summaries of {RUNS} runs: {all_ms:.0f} ms, {all_ms / each_ms:.2f}× asking for each")
        dump_ms = median_ms(lambda: dump_ledger(ledger, folder / "dump"), 1)
    print(f"start, list and stop, {RUNS} runs: {median_ms(list_from_cold):.0f} ms")
    os.environ["FLEETTUNE_HOME"] = str(folder / "second")
    with open_redis(None) as ledger:
        load_ms = median_ms(lambda: load_ledger(ledger, folder / "dump"), 1)
    size_mb = (folder / "dump").stat().st_size / 1e6
    print(f"a dump of {size_mb:.0f} MB: written in {dump_ms / 1000:.1f} s, loaded in {load_ms / 1000:.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
