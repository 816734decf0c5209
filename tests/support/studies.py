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
    }
    for key, value in sections.items():
        document[key] = document.get(key, {}) | value if isinstance(value, dict) else value
    return document


def simulated_setup(strategy=None, **sections):
    study = Study.model_validate(study_document(**sections))
    workload = load_workload(study.workload, study.model)
    space = Space(study, simulated_facts(study), workload.longest_request_tokens)
    return Setup(study, space, workload, **({"strategy": strategy} if strategy else {}))
