"""The README's plot: tokens a second for one sequence, beside vLLM and the floor."""

from pathlib import Path

from matplotlib.figure import Figure

from bench.report.models import Jobs

# Each model's name in bench.serving, and in bench.models.
MODELS = {
    "Llama 3 8B, int4": "Llama 3 8B, int4",
    "Llama 3 8B, nvfp4": "Llama 3 8B, nvfp4",
    "gpt-oss-20b, mxfp4": "gpt-oss-20b, mxfp4 experts",
    "Qwen3-30B-A3B, int4": "Qwen3-30B-A3B, int4",
}
COLORS = {
    "vLLM's best kernels": "#9a9a9a",
    "vLLM with cuquant": "#8fc1e8",
    "transformers with cuquant": "#2a7fc1",
    "CuPy with cuquant": "#123f66",
}
BAR_WIDTH = 0.21


def _speeds(models: Jobs, vllm: Jobs, served: str, generated: str) -> list[float]:
    """In the order of COLORS. The example on CuPy runs only some models."""
    engines = {job: each["tokens/s for 1"] for job, each in vllm.items() if job.startswith(served)}
    ours = engines.pop(f"{served}, cuquant")
    jobs = [f"{way} {generated}" for way in ("generate", "example")]
    return [
        max(engines.values()),
        ours,
        *(models[job]["tokens/s"] for job in jobs if job in models),
    ]


def draw(models: Jobs, vllm: Jobs, path: Path) -> None:
    figure = Figure(figsize=(8.5, 3.1), layout="constrained")
    axes = figure.subplots()
    top = 1.2 * max(
        models[f"generate {name}"]["floor tokens/s"] for name in [*MODELS.values()][:-1]
    )
    for at, (served, generated) in enumerate(MODELS.items()):
        speeds = _speeds(models, vllm, served, generated)
        for index, (speed, (label, color)) in enumerate(zip(speeds, COLORS.items(), strict=False)):
            middle = at + BAR_WIDTH * (index - (len(speeds) - 1) / 2)
            bar = axes.bar(middle, speed, BAR_WIDTH, color=color, label=None if at else label)
            axes.bar_label(bar, fmt="{:.0f}", fontsize=9)
        floor = models[f"generate {generated}"]["floor tokens/s"]
        if floor < top:
            axes.hlines(
                floor, at - 2 * BAR_WIDTH, at + 2 * BAR_WIDTH, "black", "dashed", linewidth=1
            )
        text = f"floor: {floor:.0f}" + " ↑" * (floor >= top)
        axes.text(at, min(floor, 0.9 * top), text, ha="center", va="bottom", fontsize=9)
    axes.set_xticks(range(len(MODELS)), list(MODELS))
    card = models["machine"].partition(",")[0].removeprefix("NVIDIA ")
    axes.set(ylabel=f"tokens a second, {card}", ylim=(0, top))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(COLORS), frameon=False, fontsize=9)
    figure.savefig(path, dpi=110)
