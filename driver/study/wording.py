"""How trials, probes and results are put in words, wherever they are shown."""

from ...core.confirmation import Confirmed
from ...core.probe import Probe
from ...core.record import Config, ConfigValue
from ...core.traces.profile import Profile
from ...core.trial import Trial


def _value(value: ConfigValue) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def describe_config(config: Config, baseline: Config | None = None) -> str:
    """The whole config, or how it differs from the baseline."""
    base = baseline or {}
    flags = [f"{flag}={_value(value)}" for flag, value in config.items() if base.get(flag) != value]
    flags += [f"{flag}=default" for flag in base if flag not in config]
    return " ".join(flags) or ("as the baseline" if base else "defaults")


def describe_score(trial: Trial) -> str:
    if trial.state != "done":
        return f"{trial.state}: {trial.failure.kind}" if trial.failure else trial.state
    if trial.request_rate_per_gpu:
        return f"{'' if trial.search_end == 'resolved' else '≥ '}{trial.request_rate_per_gpu:.3g}"
    if trial.search_end == "outraced" and trial.failed_rate:
        return f"< {trial.failed_rate / trial.gpus:.3g}"
    return "infeasible" if trial.search_end == "floor" else f"undecided ({trial.search_end})"


def describe_probe(probe: Probe) -> str:
    latencies = [
        f"{name} p95 {figures.p95:,.0f} ms"
        for name, figures in (("TTFT", probe.ttft_ms), ("TPOT", probe.tpot_ms))
        if figures
    ]
    detail = "; ".join(filter(None, [probe.reason, ", ".join(latencies)]))
    return f"{probe.request_rate:.3g} req/s (load {probe.plan.load:.3g}): {probe.verdict}; {detail}"


def describe_confirmed(confirmed: Confirmed) -> str:
    rate = confirmed.request_rate_per_gpu
    if rate is None:
        return f"held in {sum(map(bool, confirmed.rounds))} of {len(confirmed.rounds)} rounds"
    return f"{rate.value:.3g} ({rate.low:.3g} to {rate.high:.3g})"


def describe_profile(profile: Profile) -> str:
    reuse = "unknown" if profile.prefix_reuse is None else f"{profile.prefix_reuse:.0%}"
    return (
        f"{profile.requests:,} requests in {profile.duration_s:.0f} s; prompts of {profile.prompt_tokens.p50:,.0f} "
        f"tokens (p95 {profile.prompt_tokens.p95:,.0f}), outputs of {profile.output_tokens.p50:,.0f} "
        f"(p95 {profile.output_tokens.p95:,.0f}); prefix reuse {reuse}."
    )
