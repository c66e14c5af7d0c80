"""The tables of whole models, from the runs of bench.models and bench.serving."""

from typing import Any

from bench.report.tables import figure, table

Jobs = dict[str, Any]
SERVING = ("tokens/s for 1", "tokens/s for 16", "tokens/s for 64", "prefill ms", "start s")
GENERATING = ("tokens/s", "floor tokens/s", "tokens/s for 16", "prefill ms", "fp8 prefill ms")


def _named(jobs: Jobs, prefix: str) -> Jobs:
    return {job.removeprefix(prefix): each for job, each in jobs.items() if job.startswith(prefix)}


def _cells(figures: dict[str, float], names: tuple[str, ...]) -> list[str]:
    return [figure(figures[name]) if name in figures else "" for name in names]


def generating(jobs: Jobs) -> str:
    examples = _named(jobs, "example ")
    lines = (
        [name, *_cells(examples.get(name, {}), ("tokens/s",)), *_cells(figures, GENERATING)]
        for name, figures in sorted(_named(jobs, "generate ").items())
    )
    speeds = ["The example", "`generate`", "Floor", "`generate`, 16 sequences"]
    return table(["Model", *speeds, "Prefill, ms", "With FP8 inputs"], lines)


def by_kernel(jobs: Jobs) -> str:
    models = dict(sorted(_named(jobs, "kernels ").items()))
    roles = dict.fromkeys(role for times in models.values() for role in times)
    lines = [
        [role, *(f"{times[role]:.0f}" if role in times else "" for times in models.values())]
        for role in roles
    ]
    floors = (1e6 / jobs[f"generate {name}"]["floor tokens/s"] for name in models)
    lines.append(["**Sum**", *(f"{sum(times.values()):.0f}" for times in models.values())])
    lines.append(["**Floor**", *(f"{floor:.0f}" for floor in floors)])
    return table(["Kernel", *models], lines)


def others(jobs: Jobs) -> str:
    lines = (
        [job, "; ".join(f"{name}: {figure(value)}" for name, value in figures.items())]
        for job, figures in jobs.items()
        if not job.startswith(("generate ", "example ", "kernels ", "machine"))
    )
    return table(["Job", "Figures"], lines)


def serving(jobs: Jobs) -> str:
    lines = ([job, *_cells(jobs[job], SERVING)] for job in sorted(jobs) if job != "machine")
    return table(["Model and kernels", "1 sequence", "16", "64", "Prefill, ms", "Start, s"], lines)


def fine_tuning(jobs: Jobs) -> str:
    names = "step ms", "peak GB"
    lines = (
        [job, *_cells(figures, names)] for job, figures in jobs.items() if "step ms" in figures
    )
    return table(["Adapters on", "Step, ms", "Peak GB"], lines)


def sections(models: Jobs, jobs: Jobs, vllm: Jobs, tuning: Jobs) -> dict[str, str]:
    return {
        "model_machine": models["machine"],
        "models": generating(models),
        "by_kernel": by_kernel(models),
        "model_figures": others(models),
        "job_machine": jobs["machine"],
        "job_figures": others(jobs),
        "tuning_machine": tuning["machine"],
        "tuning": fine_tuning(tuning),
        "vllm_machine": vllm["machine"],
        "vllm": serving(vllm),
    }
