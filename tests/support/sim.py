from fleettune.core.engines.space import Space
from fleettune.core.sim.engine import simulated_facts
from fleettune.core.spec import Study
from fleettune.core.traces.workload import load_workload


def sim_study(model="Llama-3.1-8B", trace=None, slo=None, hardware=None, **engine):
    return Study.model_validate(
        {
            "model": model,
            "engine": {"kind": "simulated", **engine},
            "hardware": hardware or {},
            "workload": {"trace": {"duration_s": 60, **(trace or {})}},
            "slo": slo or {"ttft_ms": 1000, "tpot_ms": 40},
        }
    )


def sim_space(**study):
    study = sim_study(**study)
    workload = load_workload(study.workload, None, reserve=False)
    return Space(study, simulated_facts(study), workload.longest_request_tokens), workload
