"""The grounds on which a row fails, and the figures behind them."""

import collections

from .floors import HERTZ, SMS


def faults(our, peer):
    """The objective grounds on which a row fails."""
    ratio = lambda *keys: our.total(*keys) / max(peer.total(*keys), 1)
    share = lambda side, *keys: side.total(*keys) / max(side.total("loaded"), 1)
    narrow, fill = ("loads of 8", "loads of 16", "loads of 32"), lambda side: min(side.main.programs / SMS, 1)
    waits = lambda side: side.total("cp.async") < side.total("loaded") / 2 and not side.total("UTMALDG")
    uses_wgmma = lambda side: side.main.most("wgmma", "mma").startswith("wgmma")
    grounds = {
        "spills": our.total("spilled") > max(2 * peer.total("spilled"), our.total("loaded") / 10),
        f"{our.main.programs} programs": fill(our) < fill(peer) * 0.6,
        "no tensor cores": peer.total("flops") and not our.total("flops"),
        "mma, not wgmma": our.total("flops") and uses_wgmma(peer) and not uses_wgmma(our),
        "loads not pipelined": waits(our) and not waits(peer),
        "scalar loads": share(our, *narrow) > 0.5 > share(peer, *narrow),
        f"{ratio('tensor'):.1f}x the tensor work": peer.total("tensor") and ratio("tensor") > 1.5,
        # Instructions count only where they could be felt: issuing them takes half the peer's floor.
        f"{ratio('instructions'):.1f}x the instructions": ratio("instructions") > 2
        and our.total("instructions") / (4 * SMS * HERTZ) > peer.floor / 2,
        f"{our.moved / peer.moved:.1f}x the bytes": our.moved > 1.75 * peer.moved,
        f"{our.floor / peer.floor:.1f}x the floor": our.floor > 1.5 * peer.floor,
        "a loop could not be followed": any(
            launch.guessed for side in (our, peer) for launch in side.launches
        ),
    }
    return [ground for ground, applies in grounds.items() if applies]


def figures(side):
    each = lambda f: " | ".join(str(f(launch)) for launch in side.launches)
    size = lambda n: f"{n / 2**30:.2f} GiB" if n >= 2**30 else f"{n / 2**20:.1f} MiB"
    names = collections.Counter(name for name, n in side.around if n >= 2**20)
    loads = lambda k: (
        "TMA" if k.total["UTMALDG"] else f"{k.total['cp.async'] / max(k.total['loaded'], 1):.0%}"
    )
    return {
        "programs, for 132 SMs": each(lambda k: k.programs),
        "warps": each(lambda k: k.warps),
        "registers": each(lambda k: k.code.registers),
        "local bytes a thread": each(lambda k: k.code.stack),
        "shared KiB": each(lambda k: round(k.shared / 1024)),
        "programs an SM (occupancy)": each(lambda k: f"{k.resident} ({k.resident * k.warps / 64:.0%})"),
        "tensor cores": each(lambda k: k.most("wgmma", "mma")),
        "bits of most loads": each(lambda k: k.most("loads of").split()[-1]),
        "by cp.async (stages)": each(lambda k: f"{loads(k)} ({k.stages})"),
        "hot loop: instructions": each(lambda k: round(k.hot["instructions"])),
        "hot loop: barriers": each(lambda k: round(k.hot["BAR"])),
        "load waits a program": each(lambda k: round(k.total["waits"] / k.warps / k.programs)),
        "warp instructions": f"{side.total('instructions') / 1e6:,.1f} M",
        "tensor FLOPs": f"{side.total('flops') / 1e9:,.0f} G",
        "loaded, stored": f"{size(side.total('loaded'))}, {size(side.total('stored'))}",
        "spill traffic": size(side.total("spilled")),
        "global scratch": size(side.temporary),
        "other operations": f"{len(side.around)}, {size(side.around_bytes)} {' '.join(names)}",
        "compile seconds": f"{side.seconds:.1f}",
        "bound by": each(lambda k: max(k.floors, key=k.floors.get)),
        "floor": f"{side.floor * 1e3:.3f} ms",
    }
