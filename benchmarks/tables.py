"""Writes the tables of docs/benchmarks.md, and its chart, from the two result files here."""

import json
import re
from itertools import product
from pathlib import Path

HERE = Path(__file__).parent
PAGE, CHART = HERE.parent / "docs/benchmarks.md", HERE.parent / "docs/cost.png"
CPU, GPU = (json.loads((HERE / name).read_text()) for name in ("results.json", "results-gpu.json"))
FIGURES = {name: found for run in CPU + GPU for name, found in run["figures"].items()}
TYPES = ("float16", "bfloat16", "float32")
THREADS = {"one": "one thread", "all": "all threads"}
MODELS = {"GPT-2": "language_model", "ResNet-50": "resnet50"}
LARGE = {**MODELS, "Small Llama": "small_llama"}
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
    yield *CPU[0]["machine"], "benchmarks"
    for run in CPU:
        names = sorted({name.partition("[")[0] for name in run["figures"]})
        yield *run["machine"].values(), ", ".join(f"`{n}`" for n in names) if CPU[1:] else "all"


def gpu_machine():
    keys = ("gpu", "processor", "python", "torch")
    return [keys, *([run["machine"][key] for key in keys] for run in GPU)]


def gpu_steps():
    yield "Model", "Step, ms", "Control", "Watched", "Target", "`lag=2`", "`every=1`"
    for label, name, target in (
        (
            "Llama 1B, float16 autocast, torch's scaler, 8,192 tokens",
            "llama_1b",
            "1.005; 1.002 with `lag`",
        ),
        ("Llama 7B, bfloat16, 16,384 tokens", "llama_7b[none]", "1.01"),
        ("The same, with nancheck's scaler on both sides", "llama_7b[nancheck]", "1.003"),
        ("GPT-2, bfloat16 autocast, 8,192 tokens", "gpt2", ""),
    ):
        if name in FIGURES:
            control, watched, lagging, swept = (cell(name, f"{side} / unwatched", "{:.3f}") for side in ("control", "watched", "lag=2", "every=1"))  # fmt: skip
            yield label, cell(name, "unwatched step, ms", "{:,.0f}", interval=False), control, watched, target, lagging, swept  # fmt: skip


def gpu_others():
    yield "Figure", "Result", "Target"
    for label, name, what, target in (
        ("`nancheck.unscale_` on 1B float16 gradients, over torch's", "unscale[torch.float16]", "nancheck / torch", "1"),
        ("The same in float32", "unscale[torch.float32]", "nancheck / torch", "1"),
        ("Peak memory of the 1B step, over an unwatched one", "llama_1b_counts", "watched: memory / unwatched", "1.01"),
        ("The same with `lag=2`", "llama_1b_counts", "lag=2: memory / unwatched", "1.01"),
        ("Bytes that checks move in that step, over an unwatched one", "llama_1b_counts", "watched: bytes of checks / unwatched", "1"),
        ("Waits before four updates are queued", "llama_1b_counts", "watched: waits before 4 updates", "0"),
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


def bytes_read():
    yield "GB scanned", "Ordinary step", "Whole sweep"
    for label, model in LARGE.items():
        yield label, *(cell(f"steps[{model}]", f"{side}: GB scanned", "{:.3f}") for side in ("ordinary", "every=1"))  # fmt: skip


def steps():
    yield "Model", "Step, ms", "Rounds", "Control", "Watched", "Target", "`every=1`", "Target"
    for label, name, *targets in (
        *((label, f"steps[{model}]", 1.005, 1.05) for label, model in LARGE.items()),
        *((f"{label}, compiled", f"compiled_steps[{model}]", 1.005, 1.05) for label, model in MODELS.items()),
        ("Llama, 32 layers of width 16", "host_bound_steps[narrow_llama]", 1.03, ""),
        ("100 tiny layers", "host_bound_steps[tiny_layers]", 1.1, ""),
        ("A token of `generate()`", "generate", 1.05, ""),
    ):  # fmt: skip
        if step := figure(name, "unwatched, us"):
            control, watched, swept = (cell(name, f"{side} / unwatched", "{:.3f}") for side in ("control", "watched", "every=1"))  # fmt: skip
            yield label, f"{step['median'] / 1e3:,.0f}", step["rounds"], control, watched, targets[0], swept, targets[1]  # fmt: skip


def peers():
    yield "Tool", *MODELS, "100 tiny layers"
    ours = [*(f"steps[{model}]" for model in MODELS.values()), "host_bound_steps[tiny_layers]"]
    yield "nancheck", *(cell(name, "watched / unwatched") for name in ours)
    for label, side in PEERS.items():
        names = (f"peers[{model}]" for model in (*MODELS.values(), "tiny_layers"))
        yield label, *(cell(name, f"{side} / unwatched") for name in names)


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
        ("`nancheck.unscale_` on GPT-2's gradients, over torch's", "unscale", "nancheck / torch", "1.1"),
        ("Torch's unscale and clip, over `scaler.unscale_(max_norm=...)`, with nothing to clip", "unscale_and_clip", "torch / nancheck", "at least 2"),
        ("A GPT-2 step with harm in forward, report included, over a healthy one", "from_harm_to_the_report", "forward / ordinary", "6"),
        ("The same with harm in backward", "from_harm_to_the_report", "backward / ordinary", "6"),
        ("Peak memory of GPT-2 with `every=1`, over unwatched", "peak_memory", "watched / unwatched", "1.01"),
        ("Memory gained from step 10,000 to 100,000, MiB", "100000_steps", "growth, MiB", "flat"),
        ("A step after 100,000, over one of a new monitor", "100000_steps", "old / new", "flat"),
        ("A watched step of 1,000 modules, over an unwatched one", "ten_times[modules]", "small / unwatched", ""),
        ("The same with 10,000", "ten_times[modules]", "large / unwatched", "no more"),
        ("A watched step of 2M parameters, over an unwatched one", "ten_times[size]", "small / unwatched", ""),
        ("The same with 20M", "ten_times[size]", "large / unwatched", "no more"),
        ("`install` on 10,000 modules, s", "ten_times[modules]", "install, s", "1"),
        ("The record of a tensor of 16 elements, us", "tiny_write", "write, us", "1"),
        ("What our `DebugUnderflowOverflow` adds to GPT-2, over the original's", "debug_underflow_overflow[language_model]", "added: nancheck / transformers", "0.2"),
        ("The same on 100 tiny layers", "debug_underflow_overflow[tiny_layers]", "added: nancheck / transformers", "0.2"),
    ):  # fmt: skip
        if benchmark in FIGURES:
            yield label, cell(benchmark, what), target


def stacks():
    yield "Stack", "Time, forward", "Time, backward", "Memory, forward", "Memory, backward"
    for stack in ("DDP", "FSDP2", "FSDP1", "tensor parallel", "1F1B", "ZeRO-2", "ZeRO-3"):
        figures = product(("{} / ordinary", "{}: blocks of memory added"), ("forward", "backward"))
        found = (
            cell(f"report_on[{stack}]", what.format(phase), "{:.1f}") for what, phase in figures
        )
        yield stack[0].upper() + stack[1:], *found


def counts():
    yield "Model", "Ordinary step, GB", "Launches", "Whole sweep, GB", "Launches", "Estimate, sweeps included", "With a scaler"  # fmt: skip
    for size in ("1B", "7B"):
        name = f"llama[{size}]"
        found = (cell(name, f"{kind}: {what}", style) for kind in ("ordinary", "sweep") for what, style in (("GB scanned", "{:,.1f}"), ("launches", "{:,.0f}")))  # fmt: skip
        yield f"Llama {size}", *found, *(cell(name, f"{side}: estimated %", "{:.2f}%") for side in ("install", "with a scaler"))  # fmt: skip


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
            "nancheck": figure(f"steps[{model}]", "watched / unwatched"),
            "nancheck, every=1": figure(f"steps[{model}]", "every=1 / unwatched"),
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
