import sys
from pathlib import Path

import yaml

from fleettune.core.engines.space import Space
from fleettune.core.sim.engine import simulated_facts
from fleettune.core.spec import Study
from fleettune.core.traces.workload import load_workload
from fleettune.driver.study.setup import Setup


def study_document(**sections):
    """A small simulated study. Each section that is given is laid over its default."""
    document = {
        "name": "chat",
        "model": "Llama-3.1-8B",
        "engine": {"kind": "simulated"},
        "hardware": {"gpu": "H100", "max_gpus": 4},
        "workload": {"trace": {"request_rate": 4, "duration_s": 400}, "window": {"duration_s": 40}},
        "slo": {"ttft_ms": 500, "tpot_ms": 20},
        "search": {"use_model": False},  # fitting it takes seconds
    }
    return _overlaid(document, sections)


def _overlaid(document, sections):
    for key, value in sections.items():
        document[key] = document.get(key, {}) | value if isinstance(value, dict) else value
    return document


def simulated_setup(strategy=None, **sections):
    study = Study.model_validate(study_document(**sections))
    workload = load_workload(study.workload, study.model)
    space = Space(study, simulated_facts(study), workload.longest_request_tokens)
    return Setup(study, space, workload, **({"strategy": strategy} if strategy else {}))


def write_study(folder, document):
    path = folder / f"{document['name']}.yaml"
    path.write_text(yaml.safe_dump(document))
    return path


def slots_document(**sections):
    """A real server on the actor path, with probes of about a second."""
    server = [sys.executable, str(Path(__file__).with_name("slots_server.py")), "--port", "{port}"]
    trace = {
        "request_rate": 6,
        "duration_s": 30,
        "prompt_tokens": 16,
        "output_tokens": 4,
        "interarrival_cv": 0,
    }
    document = {
        "name": "slots",
        "model": "a label",
        "engine": {
            "kind": "command",
            "argv": server,
            "vocab_size": 1000,
            "config": {"slots": 1},
            "tune": {"slots": [1, 8, 16]},
            "roles": {"slots": "concurrency"},
        },
        "hardware": {"gpu": "cpu"},
        "workload": {"trace": trace, "window": {"duration_s": 1}},
        "slo": {"ttft_ms": 450, "pass_rate": 0.8},
        "search": {
            "axis": "time",
            "high": 12,
            "after_stop": "cancel",
            "tolerance": 1,
            "min_requests": 10,
            "max_probe_s": 5,
            "confirm_rounds": 0,
        },
    }
    return _overlaid(document, sections)
