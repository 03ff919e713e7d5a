"""Draw the CPU kernels' times over those of the best of eager torch and inductor."""


def save(rows, path):
    import matplotlib

    matplotlib.use("svg")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "torch_pallas"})
    from matplotlib import pyplot

    timed = [row for row in rows if "Ours" in row]
    figure, axes = pyplot.subplots(figsize=(8, 0.26 * len(timed) + 1), layout="constrained")
    colours = ["#d08a2c" if "backward" in row["Kernel"] else "#3b75af" for row in timed]
    bars = axes.barh(range(len(timed)), [row["Ratio"] for row in timed], color=colours)
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.set_yticks(range(len(timed)), [row["Kernel"] for row in timed])
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("time over the best of eager torch and inductor, on the CPU (shorter is faster)")
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})
