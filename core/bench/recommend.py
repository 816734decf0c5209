"""Ranks models for one device, by fit and then by speed."""

import math
import statistics
from typing import Literal

from ..devices import Device
from ..record import Record
from .fit import Fit, FitVerdict
from .report import Report

Basis = Literal["measured", "peers", "scaled", "bandwidth"]

# Healthy cards turn a quarter to three quarters of their bandwidth into tokens.
_USUAL_BANDWIDTH_SHARE = 0.45
_FIT_ORDER = ("FITS", "TIGHT", "OVER")
_WORDING: dict[Basis, str] = {
    "measured": "about {} tok/s on this machine",
    "peers": "estimate: about {} tok/s, as measured on other devices of this kind",
    "scaled": "estimate: about {} tok/s, scaled by size from another model on this machine",
    "bandwidth": "estimate: about {} tok/s from the memory bandwidth, which can be wrong by half",
}


class Recommendation(Record):
    model_name: str
    verdict: FitVerdict
    tokens_per_s: float | None
    """Of generation."""
    basis: Basis | None
    estimated: bool
    summary: str
    fit: Fit


def recommend(device: Device, fits: list[Fit], reports: list[Report]) -> list[Recommendation]:
    """`reports` may be of any device."""
    usable = [
        r for r in reports if r.tg128 and not (r.fell_back or r.above_ceiling or r.depth) and r.offloads_all
    ]
    usable.sort(key=lambda report: (not report.trusted, -report.at))
    own = [report for report in usable if report.device_id == device.uuid]
    peers = [r for r in usable if r.trusted and r.card == device.name and r.device_id != device.uuid]
    ranked = [_recommendation(fit, device, own, peers) for fit in fits]
    return sorted(ranked, key=lambda item: (_FIT_ORDER.index(item.verdict), -(item.tokens_per_s or 0)))


def _recommendation(fit: Fit, device: Device, own: list[Report], peers: list[Report]) -> Recommendation:
    speed, basis = (None, None) if fit.verdict == "OVER" else _speed(fit, device, own, peers)
    summary = fit.advice or "not measured yet: run `fleettune bench run`"
    if speed and basis:
        summary = _WORDING[basis].format(f"{float(f'{speed:.2g}'):g}")
        if basis == "measured" and not _of_model(own, fit)[0].trusted:
            summary += " (unstable or throttled: measure it again)"
    return Recommendation(
        model_name=fit.model_name,
        verdict=fit.verdict,
        tokens_per_s=speed,
        basis=basis,
        estimated=basis not in (None, "measured"),
        summary=summary,
        fit=fit,
    )


def _speed(
    fit: Fit, device: Device, own: list[Report], peers: list[Report]
) -> tuple[float | None, Basis | None]:
    if speeds := _speeds(_of_model(own, fit)):
        return speeds[0], "measured"
    if speeds := _speeds(_of_model(peers, fit)):
        return statistics.median(speeds), "peers"
    if others := [(r.active_bytes, r.tg128.mean) for r in own if r.trusted and r.active_bytes and r.tg128]:
        size, speed = min(others, key=lambda other: abs(math.log(other[0] / fit.active_bytes)))
        ceiling = (device.bandwidth_gb_s or math.inf) * 1e9 / fit.active_bytes
        return min(speed * size / fit.active_bytes, ceiling), "scaled"
    if device.bandwidth_gb_s:
        return _USUAL_BANDWIDTH_SHARE * device.bandwidth_gb_s * 1e9 / fit.active_bytes, "bandwidth"
    return None, None


def _of_model(reports: list[Report], fit: Fit) -> list[Report]:
    # Name and size, so that ranking a folder does not mean hashing it. llama.cpp's size leaves out padding.
    return [
        report
        for report in reports
        if report.model_name == fit.model_name
        and math.isclose(report.model_bytes or 0, fit.model_bytes, rel_tol=0.01)
    ]


def _speeds(reports: list[Report]) -> list[float]:
    return [report.tg128.mean for report in reports if report.tg128]
