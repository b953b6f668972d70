"""Writes the tables of docs/benchmarks.md, and its chart, from the two result files here."""

import json
import re
from itertools import product
from pathlib import Path

HERE = Path(__file__).parent
PAGE, CHART = HERE.parent / "docs/benchmarks.md", HERE.parent / "docs/cost.png"
CPU, GPU = (json.loads((HERE / name).read_text()) for name in ("results.json", "results-gpu.json"))
FIGURES = CPU["figures"] | GPU["figures"]
TYPES = ("float16", "bfloat16", "float32")
THREADS = {"one": "one thread", "all": "all threads"}
MODELS = {"GPT-2": "language_model", "ResNet-50": "resnet50"}
PEERS = {
    "`detect_anomaly`": "detect_anomaly",
    "`DebugUnderflowOverflow`": "DebugUnderflowOverflow",
    "`isfinite` hooks": "hooks",
}


def figure(benchmark, what):
    return FIGURES.get(benchmark, {}).get(what)


def cell(benchmark, what, style="{:.2f}", *, interval=True):
    """In bold if it misses its target."""
    if (found := figure(benchmark, what)) is None:
        return "not run"
    median = found["median"]
    text = style.format(median)
    if not found.get("at_least", median) <= median <= found.get("at_most", median):
        text = f"**{text}**"
    if interval and found["rounds"] > 1:
        text += f" [{style.format(found['low'])}, {style.format(found['high'])}]"
    return text


def machine():
    return [CPU["machine"], CPU["machine"].values()]


def gpu_machine():
    keys = ("gpu", "processor", "python", "torch")
    return [keys, [GPU["machine"][key] for key in keys]]


def gpu_steps():
    yield "Model", "Step, ms", "Control", "Watched", "Target", "`every=1`"
    for label, name, target in (
        ("Llama 7B, bfloat16, 16,384 tokens", "llama_7b[none]", "1.01"),
        ("The same, with nancheck's scaler on both sides", "llama_7b[nancheck]", "1.003"),
        ("Llama 1B, float16 autocast, torch's scaler, 8,192 tokens", "llama_1b", "1.01"),
        ("GPT-2, bfloat16 autocast, 8,192 tokens", "gpt2", ""),
    ):
        if name in FIGURES:
            control, watched, swept = (cell(name, f"{side} / unwatched", "{:.3f}") for side in ("control", "watched", "every=1"))  # fmt: skip
            yield label, cell(name, "unwatched step, ms", "{:,.0f}", interval=False), control, watched, target, swept  # fmt: skip


def gpu_others():
    yield "Time", "Result", "Target"
    for label, name, what, target in (
        ("`nancheck.unscale_` on 1B float16 gradients, over torch's", "unscale[torch.float16]", "nancheck / torch", "1"),
        ("The same in float32", "unscale[torch.float32]", "nancheck / torch", "1"),
        ("A hook's record on the host, over `tensor.sum()`", "a_hook_on_the_host", "100 hooks / 100 sums", ""),
        *((f"A Llama 1B step under {tool}, over an unwatched one", "peers", f"{side} / unwatched", "") for tool, side in PEERS.items()),
    ):  # fmt: skip
        if name in FIGURES:
            yield label, cell(name, what), target


def gpu_scan():
    sizes = (4, 64, 256, 1024)
    yield "Type", *(f"{size:,} MiB" for size in sizes)
    for dtype in ("float8_e4m3fn", *TYPES, "float64"):
        yield dtype, *(
            cell(name, "scan, GB/s", "{:,.0f}", interval=False) + ", " + cell(name, "copy / scan", "{:.3f}", interval=False)
            for name in (f"scan[{dtype}-{size}]" for size in sizes)
        )  # fmt: skip


def where_time_goes():
    yield "Model", "Step", "GB scanned", "GB/s", "Share of nancheck's time"
    for label, model in MODELS.items():
        for step, side in (("Ordinary", "ordinary"), ("Sweep", "every=1")):
            columns = (("GB scanned", "{:.2f}"), ("GB/s", "{:.0f}"), ("share in scans", "{:.0%}"))
            yield label, step, *(cell(f"steps[eager-{model}]", f"{side}: {what}", style) for what, style in columns)  # fmt: skip


def steps():
    yield "Model", "Step", "Control", "Watched", "Inside nancheck", "`every=1`", "Inside nancheck"
    yield "Target", "", "", "1.01", "1%", "1.05", "5%"
    for mode in ("eager", "compiled"):
        for label, model in MODELS.items():
            name = f"steps[{mode}-{model}]"
            step = figure(name, "unwatched, us")
            yield (
                f"{label}, {mode}",
                f"{step['median'] / 1e6:.1f} s" if step else "not run",
                cell(name, "control / unwatched"),
                cell(name, "watched / unwatched", "{:.3f}"),
                cell(name, "inside, watched / unwatched", "{:.2%}", interval=False),
                cell(name, "every=1 / unwatched", "{:.3f}"),
                cell(name, "inside, every=1 / unwatched", "{:.2%}", interval=False),
            )


def peers():
    yield "Tool", *MODELS, "100 tiny layers"
    ours = [cell(f"steps[eager-{model}]", "watched / unwatched") for model in MODELS.values()]
    yield "nancheck", *ours, cell("tiny_layers", "watched / unwatched")
    for label, side in PEERS.items():
        names = [*(f"peers[{model}]" for model in MODELS.values()), "tiny_layers"]
        yield label, *(cell(name, f"{side} / unwatched") for name in names)
    yield (
        "Empty hooks, and one scan of the gradients",
        "",
        "",
        cell("tiny_layers", "floor / unwatched"),
    )
    yield "Control", "", "", cell("tiny_layers", "control / unwatched")


def scan():
    yield "Peer", "Setting", *TYPES, "Target"
    for isa in ("avx512", "avx2"):
        for threads in THREADS:
            names = (f"from_memory[{isa}-{threads}-{dtype}]" for dtype in TYPES)
            setting = f"256 MiB, {isa}, {THREADS[threads]}"
            yield (
                "A plain read",
                setting,
                *(cell(n, "read / scan", "{:.3f}", interval=False) for n in names),
                0.95,
            )
    for mib, threads in product((1, 8, 256), THREADS):
        names = [f"against_torch[{threads}-{mib}-{dtype}]" for dtype in TYPES]
        ours, reads = ([cell(n, f"aminmax / {side}", "{:.1f}", interval=False) for n in names] for side in ("scan", "read"))  # fmt: skip
        target = "2.5 in 16 bits" if mib < 256 else ""
        yield "`torch.aminmax`", f"{mib} MiB, {THREADS[threads]}", *map("{} ({})".format, ours, reads), target  # fmt: skip
    for mib in (1, 8, 256):
        cells = (cell(f"against_torch[all-{mib}-{dtype}]", "four fields / scan", "{:.0f}", interval=False) for dtype in TYPES)  # fmt: skip
        yield "torch's expression for four fields", f"{mib} MiB, all threads", *cells, 10


def others():
    yield "Work", "Result", "Target"
    for label, benchmark, what, target in (
        ("All of nancheck's time in a GPT-2 step with its scaler and `max_norm`, over torch's unscale and clip", "with_the_scaler", "nancheck / torch", "under 1"),
        ("`nancheck.unscale_` on GPT-2's gradients, over torch's", "unscale", "nancheck / torch", "1.1"),
        ("Torch's unscale and clip, over `scaler.unscale_(max_norm=...)`, with nothing to clip", "unscale_and_clip", "torch / nancheck", "at least 2"),
        ("From harm in forward to the report, in GPT-2 steps", "from_harm_to_the_report", "forward / ordinary", "5"),
        ("From harm in backward to the report", "from_harm_to_the_report", "backward / ordinary", "5"),
        ("Peak memory of GPT-2 with `every=1`, over unwatched", "peak_memory", "watched / unwatched", "1.01"),
        ("Memory gained from step 10,000 to 100,000, MiB", "100000_steps", "growth, MiB", "flat"),
        ("A step after 100,000, over one of a new monitor", "100000_steps", "old / new", "flat"),
        ("Cost with 10,000 modules, over 1,000", "ten_times[modules]", "large / small", "10"),
        ("Cost with 20M parameters, over 2M", "ten_times[size]", "large / small", "10"),
        ("`install` on 10,000 modules, s", "ten_times[modules]", "install, s", "1"),
        ("The record of a tensor of 16 elements, us", "tiny_write", "write, us", "1"),
        ("What our `DebugUnderflowOverflow` adds to GPT-2, over the original's", "debug_underflow_overflow[language_model]", "added: nancheck / transformers", "0.2"),
        ("The same on 100 tiny layers", "debug_underflow_overflow[tiny_layers]", "added: nancheck / transformers", "0.2"),
    ):  # fmt: skip
        yield label, cell(benchmark, what), target


def llama():
    yield "Step", "GB scanned", "Launches", "Waits", "Collectives"
    for kind in ("ordinary", "sweep"):
        counts = ("GB scanned", "launches", "waits", "collectives")
        yield kind.title(), *(cell("llama", f"{kind}: {what}", "{:,.0f}") for what in counts)


def estimate():
    yield "Estimate for an H100, sweeps included", "Added", "Target"
    yield "`install`", cell("llama", "install: estimated %", "{:.2f}%"), "1%"
    yield "With nancheck's scaler", cell("llama", "with the scaler: estimated %", "{:.3f}%"), "0.3%"


def markdown(rows):
    head, *body = ("| " + " | ".join(map(str, row)) + " |\n" for row in rows)
    return head + "|---" * (head.count(" | ") + 1) + "|\n" + "".join(body)


def page():
    """Each table stands after a comment that names the function that makes it."""
    table = r"(<!-- tables\.py: (\w+) -->\n\n)(\|.*\n)*"
    return re.sub(table, lambda m: m[1] + markdown(globals()[m[2]]()), PAGE.read_text())


def draw():
    from matplotlib.figure import Figure

    chart = Figure(figsize=(8, 2.2), layout="constrained")
    for axes, (label, model) in zip(chart.subplots(1, 2, sharey=True), MODELS.items(), strict=True):
        found = {
            "nancheck": figure(f"steps[eager-{model}]", "watched / unwatched"),
            "nancheck, every=1": figure(f"steps[eager-{model}]", "every=1 / unwatched"),
            **{
                k.replace("`", ""): figure(f"peers[{model}]", f"{v} / unwatched")
                for k, v in PEERS.items()
            },
        }
        added = [[100 * (f[key] - 1) for f in found.values()] for key in ("median", "low", "high")]
        axes.barh(list(found), added[0], color=["#1f5fa8"] * 2 + ["#999999"] * 3)
        axes.hlines(list(found), *added[1:], color="black", linewidth=1)
        axes.set(title=label, xlabel="time added to a step, %")
        axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    chart.savefig(CHART, dpi=100)


if __name__ == "__main__":
    PAGE.write_text(page())
    draw()
