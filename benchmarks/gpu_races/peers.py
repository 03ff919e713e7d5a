"""The same jobs in hand-written Triton: pointers, no TMA and no autotuning."""

import math

import torch
import triton
import triton.language as tl

RECORDED = None  # a list while the peers are only compiled


def launch(kernel, programs, *args, warps=4, stages=3, **constants):
    if RECORDED is None:
        kernel[(programs,)](*args, num_warps=warps, num_stages=stages, **constants)
    else:
        RECORDED.append((kernel, programs, args, warps, stages, constants))


def empty(like, *shape, dtype=None):
    return torch.empty(shape or like.shape, dtype=dtype or like.dtype, device=like.device)


@triton.jit
def t_swiglu(gate, up, out):
    at = tl.program_id(0) * 2048 + tl.arange(0, 2048)
    g = tl.load(gate + at).to(tl.float32)
    tl.store(out + at, g * tl.sigmoid(g) * tl.load(up + at))


def peer_swiglu(gate, up):
    launch(t_swiglu, gate.numel() // 2048, gate, up, out := empty(gate), warps=8)
    return out


@triton.jit
def t_rms(x, weight, out, N: tl.constexpr):
    lanes = tl.arange(0, N)
    y = tl.load(x + tl.program_id(0) * N + lanes).to(tl.float32)
    tl.store(
        out + tl.program_id(0) * N + lanes, y * tl.rsqrt(tl.sum(y * y) / N + 1e-6) * tl.load(weight + lanes)
    )


def peer_rms(x, weight):
    launch(t_rms, len(x), x, weight, out := empty(x), warps=8, N=x.shape[1])
    return out


@triton.jit
def t_rms_back(x, weight, grad, dx, parts, ROWS: tl.constexpr, N: tl.constexpr):
    lanes = tl.arange(0, N)
    w, dw = tl.load(weight + lanes).to(tl.float32), tl.zeros((N,), tl.float32)
    for row in range(ROWS):
        at = (tl.program_id(0) * ROWS + row) * N + lanes
        y, g = tl.load(x + at).to(tl.float32), tl.load(grad + at).to(tl.float32)
        scale = tl.rsqrt(tl.sum(y * y) / N + 1e-6)
        y *= scale
        dw += g * y
        tl.store(dx + at, scale * (g * w - y * (tl.sum(g * w * y) / N)))
    tl.store(parts + tl.program_id(0) * N + lanes, dw)


def peer_rms_back(x, weight, grad):
    parts = empty(x, len(x) // 64, x.shape[1], dtype=torch.float32)
    launch(t_rms_back, len(parts), x, weight, grad, dx := empty(x), parts, warps=8, ROWS=64, N=x.shape[1])
    return dx, parts.sum(0, keepdim=True).to(weight.dtype)


@triton.jit
def t_softmax(x, out, N: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, BLOCK)
    if N == BLOCK:
        y = tl.load(x + at).to(tl.float32)
        y = tl.exp(y - tl.max(y))
        tl.store(out + at, y * (1 / tl.sum(y)))
    else:
        peak, mass = -1e30, 0.0
        for start in range(0, N, BLOCK):
            y = tl.load(x + at + start, start + tl.arange(0, BLOCK) < N, -float("inf")).to(tl.float32)
            higher = tl.maximum(peak, tl.max(y))
            mass, peak = mass * tl.exp(peak - higher) + tl.sum(tl.exp(y - higher)), higher
        for start in range(0, N, BLOCK):
            real = start + tl.arange(0, BLOCK) < N
            tl.store(
                out + at + start,
                tl.exp(tl.load(x + at + start, real).to(tl.float32) - peak) * (1 / mass),
                real,
            )


def peer_softmax(x):
    n = x.shape[1]
    block = n if n <= 32768 and not n & (n - 1) else 16384
    launch(t_softmax, len(x), x, out := empty(x), warps=32 if block > 16384 else 16, N=n, BLOCK=block)
    return out


@triton.jit
def t_top_8(x, values, places, N: tl.constexpr):
    rows, lanes, slots = (
        tl.program_id(0) * 8 + tl.arange(0, 8)[:, None],
        tl.arange(0, N)[None],
        tl.arange(0, 8)[None],
    )
    y, best, where = tl.load(x + rows * N + lanes), tl.zeros((8, 8), tl.float32), tl.zeros((8, 8), tl.int32)
    for turn in range(8):
        top = tl.max(y, 1)[:, None]
        place = tl.min(tl.where(y == top, lanes, N), 1)[:, None]
        best, where = tl.where(slots == turn, top, best), tl.where(slots == turn, place, where)
        y = tl.where(lanes == place, -float("inf"), y)
    tl.store(values + rows * 8 + slots, best)
    tl.store(places + rows * 8 + slots, where)


def peer_top_8(x):
    out = empty(x, len(x), 8), empty(x, len(x), 8, dtype=torch.int32)
    launch(t_top_8, len(x) // 8, x, *out, warps=2, N=x.shape[1])
    return out


@triton.jit
def t_sort(x, out, N: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(out + at, tl.sort(tl.load(x + at)))


def peer_sort(x):
    launch(t_sort, len(x), x, out := empty(x), N=x.shape[1])
    return out


@triton.jit
def t_tile(
    a,
    b,
    rows,
    columns,
    K: tl.constexpr,
    A0: tl.constexpr,
    A1: tl.constexpr,
    B0: tl.constexpr,
    B1: tl.constexpr,
):
    along = tl.arange(0, 64)
    a, b = a + rows[:, None] * A0 + along[None] * A1, b + along[:, None] * B0 + columns[None] * B1
    total = tl.zeros((128, 256), tl.float32)
    for _ in range(K // 64):
        total = tl.dot(tl.load(a), tl.load(b), total)
        a, b = a + 64 * A1, b + 64 * B0
    return total


@triton.jit
def t_corner(M: tl.constexpr, N: tl.constexpr):
    """Programs go down 8 tiles before they go across, so that a wave shares its operands in the L2."""
    DOWN: tl.constexpr = 8 if M % 1024 == 0 else 1
    band, within = tl.program_id(0) // (DOWN * (N // 256)), tl.program_id(0) % (DOWN * (N // 256))
    tile = within // DOWN
    return (band * DOWN + within % DOWN) * 128 + tl.arange(0, 128), tile * 256 + tl.arange(0, 256), tile


@triton.jit
def t_matmul(
    a,
    b,
    out,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    A0: tl.constexpr,
    A1: tl.constexpr,
    B0: tl.constexpr,
    B1: tl.constexpr,
):
    rows, columns, _ = t_corner(M, N)
    tl.store(out + rows[:, None] * N + columns[None], t_tile(a, b, rows, columns, K, A0, A1, B0, B1))


def peer_matmul(a, b, out=None):
    (m, k), n = a.shape, b.shape[1]
    strides = dict(zip(("A0", "A1", "B0", "B1"), (*a.stride(), *b.stride())))
    out = empty(a, m, n) if out is None else out
    launch(t_matmul, m // 128 * (n // 256), a, b, out, warps=8, M=m, N=n, K=k, **strides)
    return out


def peer_matmul_back(a, b, grad):
    return peer_matmul(grad, b.T), peer_matmul(a.T, grad)


@triton.jit
def t_gmm(a, b, sizes, out, G: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    tile, group, first, end, tiles, rows_before = tl.program_id(0) // (N // 256), 0, 0, 0, 0, 0
    for g in tl.static_range(G):
        size = tl.load(sizes + g)
        reached = tile >= tiles
        group, end = tl.where(reached, g, group), tl.where(reached, rows_before + size, end)
        first = tl.where(reached, rows_before + (tile - tiles) * 128, first)
        tiles, rows_before = tiles + (size + 127) // 128, rows_before + size
    if first < end:
        rows, columns = first + tl.arange(0, 128), tl.program_id(0) % (N // 256) * 256 + tl.arange(0, 256)
        total = t_tile(a, b + group * K * N, tl.minimum(rows, end - 1), columns, K, K, 1, N, 1)
        tl.store(out + rows[:, None] * N + columns[None], total, rows[:, None] < end)


def peer_gmm(a, b, sizes):
    (groups, k, n), out = b.shape, empty(a, len(a), b.shape[2])
    launch(t_gmm, (len(a) // 128 + groups) * (n // 256), a, b, sizes, out, warps=8, G=groups, N=n, K=k)
    return out


@triton.jit
def t_online(scores, v, peak, mass, total):
    higher = tl.maximum(peak, tl.max(scores, 1))
    weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
    return higher, mass * fade + tl.sum(weights, 1), tl.dot(weights.to(v.dtype), v, total * fade[:, None])


@triton.jit
def t_flash(q, k, v, out, lse, L: tl.constexpr, D: tl.constexpr, SCALE: tl.constexpr):
    head, first = tl.program_id(0) // (L // 128), tl.program_id(0) % (L // 128) * 128
    rows, lanes = first + tl.arange(0, 128), head * L * D + tl.arange(0, D)[None]
    queries = tl.load(q + rows[:, None] * D + lanes)
    peak, mass, total = (
        tl.full((128,), -1e30, tl.float32),
        tl.zeros((128,), tl.float32),
        tl.zeros((128, D), tl.float32),
    )
    for diagonal in tl.static_range(2):
        for start in range(first * diagonal, first + 128 * diagonal, 64):
            keys = start + tl.arange(0, 64)
            scores = tl.dot(queries, tl.load(k + keys[:, None] * D + lanes).T) * (SCALE * 1.44269504)
            if diagonal:
                scores = tl.where(keys[None] <= rows[:, None], scores, -1e30)
            peak, mass, total = t_online(scores, tl.load(v + keys[:, None] * D + lanes), peak, mass, total)
    tl.store(out + rows[:, None] * D + lanes, total / mass[:, None])
    tl.store(lse + head * L + rows, peak + tl.log2(mass))


@triton.jit
def t_flash_dq(q, k, v, out, grad, lse, delta, dq, L: tl.constexpr, D: tl.constexpr, SCALE: tl.constexpr):
    head, first = tl.program_id(0) // (L // 128), tl.program_id(0) % (L // 128) * 128
    rows, lanes = first + tl.arange(0, 128), head * L * D + tl.arange(0, D)[None]
    at = rows[:, None] * D + lanes
    queries, g, shift = tl.load(q + at), tl.load(grad + at), tl.load(lse + head * L + rows)
    mean, total = tl.sum(g.to(tl.float32) * tl.load(out + at), 1), tl.zeros((128, D), tl.float32)
    tl.store(delta + head * L + rows, mean)
    for diagonal in tl.static_range(2):
        for start in range(first * diagonal, first + 128 * diagonal, 64):
            keys = start + tl.arange(0, 64)
            ks, vs = tl.load(k + keys[:, None] * D + lanes), tl.load(v + keys[:, None] * D + lanes)
            weights = tl.exp2(tl.dot(queries, ks.T) * (SCALE * 1.44269504) - shift[:, None])
            if diagonal:
                weights = tl.where(keys[None] <= rows[:, None], weights, 0)
            total = tl.dot((weights * (tl.dot(g, vs.T) - mean[:, None])).to(ks.dtype), ks, total)
    tl.store(dq + at, total * SCALE)


@triton.jit
def t_flash_dkv(q, k, v, grad, lse, delta, dk, dv, L: tl.constexpr, D: tl.constexpr, SCALE: tl.constexpr):
    head, first = tl.program_id(0) // (L // 128), tl.program_id(0) % (L // 128) * 128
    keys, lanes = first + tl.arange(0, 128), head * L * D + tl.arange(0, D)[None]
    at = keys[:, None] * D + lanes
    ks, vs, for_k, for_v = (
        tl.load(k + at),
        tl.load(v + at),
        tl.zeros((128, D), tl.float32),
        tl.zeros((128, D), tl.float32),
    )
    for below in tl.static_range(2):
        for start in range(first + 128 * below, L if below else first + 128, 32):
            rows = start + tl.arange(0, 32)
            queries, g = tl.load(q + rows[:, None] * D + lanes), tl.load(grad + rows[:, None] * D + lanes)
            weights = tl.exp2(
                tl.dot(ks, queries.T) * (SCALE * 1.44269504) - tl.load(lse + head * L + rows)[None]
            )
            if not below:
                weights = tl.where(keys[:, None] <= rows[None], weights, 0)
            for_v = tl.dot(weights.to(g.dtype), g, for_v)
            pulled = weights * (tl.dot(vs, g.T) - tl.load(delta + head * L + rows)[None])
            for_k = tl.dot(pulled.to(g.dtype), queries, for_k)
    tl.store(dk + at, for_k * SCALE)
    tl.store(dv + at, for_v)


def peer_flash(q, k, v, grad=None):
    """With `grad`, the forward and then the backward."""
    (length, depth), programs = q.shape[2:], math.prod(q.shape[:3]) // 128
    options = {"warps": 8, "L": length, "D": depth, "SCALE": depth**-0.5}
    out, lse, delta = empty(q), *(empty(q, *q.shape[:3], dtype=torch.float32) for _ in range(2))
    launch(t_flash, programs, q, k, v, out, lse, **options)
    if grad is None:
        return out
    launch(t_flash_dq, programs, q, k, v, out, grad, lse, delta, dq := empty(q), **options)
    launch(t_flash_dkv, programs, q, k, v, grad, lse, delta, dk := empty(k), dv := empty(v), **options)
    return dq, dk, dv


@triton.jit
def t_pages(
    queries,
    k,
    v,
    table,
    start,
    stop,
    seen,
    PAGE: tl.constexpr,
    PER_PAGE: tl.constexpr,
    PER_KEY: tl.constexpr,
    ROWS: tl.constexpr,
    D: tl.constexpr,
):
    """Keys `start` to `stop` of one head and sequence. Row r sees those up to `seen[r]`."""
    peak, mass = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, D), tl.float32)
    for first in range(start, stop, 64):
        keys = first + tl.arange(0, 64)
        pages = tl.load(table + keys // PAGE, keys < stop, 0)
        at, real = (
            (pages * PER_PAGE + keys % PAGE * PER_KEY)[:, None] + tl.arange(0, D)[None],
            keys[:, None] < stop,
        )
        scores = tl.dot(queries, tl.load(k + at, real, 0).T) * 1.44269504
        scores = tl.where(keys[None] <= seen[:, None], scores, -float("inf"))
        peak, mass, total = t_online(scores, tl.load(v + at, real, 0), peak, mass, total)
    return peak, mass, total


@triton.jit
def t_decode(
    q,
    k,
    v,
    lengths,
    table,
    parts,
    lse,
    KV: tl.constexpr,
    GROUP: tl.constexpr,
    PAGES: tl.constexpr,
    PAGE: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    D: tl.constexpr,
):
    pair, part, rows = tl.program_id(0) // SPLITS, tl.program_id(0) % SPLITS, tl.arange(0, 16)
    length, heads, lanes = tl.load(lengths + pair // KV), pair * GROUP + rows, tl.arange(0, D)[None]
    span, cache = tl.cdiv(length, SPLITS * 64) * 64, pair % KV * PAGES * PAGE * D
    stop = tl.minimum(length, part * span + span)
    queries, seen = (
        tl.load(q + heads[:, None] * D + lanes, rows[:, None] < GROUP, 0),
        tl.full((16,), stop - 1, tl.int32),
    )
    peak, mass, total = t_pages(
        queries,
        k + cache,
        v + cache,
        table + pair // KV * WIDTH,
        part * span,
        stop,
        seen,
        PAGE,
        PAGE * D,
        D,
        16,
        D,
    )
    mass = tl.maximum(mass, 1e-30)
    tl.store(
        parts + (heads * SPLITS + part)[:, None] * D + lanes, total / mass[:, None], rows[:, None] < GROUP
    )
    tl.store(lse + heads * SPLITS + part, peak + tl.log2(mass), rows < GROUP)


@triton.jit
def t_merge(parts, lse, out, SPLITS: tl.constexpr, D: tl.constexpr):
    at, lanes = tl.program_id(0) * SPLITS + tl.arange(0, SPLITS), tl.arange(0, D)
    weights = tl.exp2(tl.load(lse + at) - tl.max(tl.load(lse + at)))
    mixed = tl.sum(tl.load(parts + at[:, None] * D + lanes[None]) * weights[:, None], 0)
    tl.store(out + tl.program_id(0) * D + lanes, mixed / tl.sum(weights))


def peer_paged(q, k, v, lengths, table):
    """Flash decoding: where sequences are few, each is cut among programs."""
    (batch, heads, depth), (kv_heads, pages, page, _) = q.shape, k.shape
    splits = triton.next_power_of_2(max(min(512 // (batch * kv_heads), table.shape[1] * page // 128), 1))
    parts, lse = (empty(q, batch, heads, splits, n, dtype=torch.float32) for n in (depth, 1))
    sizes = {
        "KV": kv_heads,
        "GROUP": heads // kv_heads,
        "PAGES": pages,
        "PAGE": page,
        "WIDTH": table.shape[1],
    }
    launch(
        t_decode,
        batch * kv_heads * splits,
        q,
        k,
        v,
        lengths,
        table,
        parts,
        lse,
        SPLITS=splits,
        D=depth,
        **sizes,
    )
    launch(t_merge, batch * heads, parts, lse, out := empty(q), SPLITS=splits, D=depth)
    return out


@triton.jit
def t_ragged(
    q,
    cache,
    lengths,
    table,
    starts,
    count,
    out,
    KV: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE: tl.constexpr,
    WIDTH: tl.constexpr,
    D: tl.constexpr,
):
    EACH: tl.constexpr = 64 // GROUP
    tile, head, sequence, past = tl.program_id(0) // KV, tl.program_id(0) % KV, 0, tl.load(count)
    while past - sequence > 1:  # sequence s has the tiles from starts[s] // EACH + s on
        middle = (sequence + past) // 2
        reached = tl.load(starts + middle) // EACH + middle <= tile
        sequence, past = tl.where(reached, middle, sequence), tl.where(reached, past, middle)
    start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    first, length = start + (tile - start // EACH - sequence) * EACH, tl.load(lengths + sequence)
    if first < end:
        tokens = first + tl.arange(0, 64) // GROUP
        at = ((tokens * KV + head) * GROUP + tl.arange(0, 64) % GROUP)[:, None] * D + tl.arange(0, D)[None]
        k, stop = cache + 2 * head * D, tl.minimum(length, length - end + first + EACH)
        _, mass, total = t_pages(
            tl.load(q + at, tokens[:, None] < end, 0), k, k + D, table + sequence * WIDTH, 0, stop,
            length - end + tokens, PAGE, PAGE * 2 * KV * D, 2 * KV * D, 64, D,
        )  # fmt: skip
        tl.store(out + at, total / mass[:, None], tokens[:, None] < end)


def peer_ragged(q, cache, lengths, table, starts, count):
    (tokens, heads, depth), page, kv_heads = q.shape, cache.shape[1], cache.shape[2] // 2
    sizes = {"KV": kv_heads, "GROUP": heads // kv_heads, "PAGE": page, "WIDTH": table.shape[1], "D": depth}
    programs = (tokens * sizes["GROUP"] // 64 + len(table)) * kv_heads
    launch(t_ragged, programs, q, cache, lengths, table, starts, count, out := empty(q), **sizes)
    return out


@triton.jit
def t_logits(x, weight, labels, parts, chosen, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    rows, words, tile = t_corner(M, N)
    logits, label = t_tile(x, weight, rows, words, K, K, 1, 1, K), tl.load(labels + rows)
    peak = tl.max(logits, 1)
    tl.store(parts + tile * M + rows, peak + tl.log(tl.sum(tl.exp(logits - peak[:, None]), 1)))
    tl.store(
        chosen + rows, tl.sum(tl.where(words[None] == label[:, None], logits, 0), 1), label // 256 == tile
    )


@triton.jit
def t_logits_back(x, weight, labels, lse, grad, out, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    rows, words, _ = t_corner(M, N)
    odds = tl.exp(t_tile(x, weight, rows, words, K, K, 1, 1, K) - tl.load(lse + rows)[:, None])
    pulled = (odds - (words[None] == tl.load(labels + rows)[:, None])) * tl.load(grad + rows)[:, None]
    tl.store(out + rows[:, None] * N + words[None], pulled)


def peer_cross_entropy(x, weight, labels, grad=None):
    """With `grad`, the forward and the backward. That stores the logits' gradient, in `x`'s dtype."""
    (m, k), n = x.shape, len(weight)
    options, programs = {"warps": 8, "M": m, "N": n, "K": k}, m // 128 * (n // 256)
    parts, chosen = (empty(x, *shape, dtype=torch.float32) for shape in ((n // 256, m), (m,)))
    launch(t_logits, programs, x, weight, labels, parts, chosen, **options)
    lse = parts.logsumexp(0)
    if grad is None:
        return (lse - chosen)[:, None]
    launch(t_logits_back, programs, x, weight, labels, lse, grad, pulled := empty(x, m, n), **options)
    return peer_matmul(pulled, weight), peer_matmul(pulled.T, x)


@triton.jit
def t_chain(a1, x1, a2, x2):
    return a1 * a2, x1 * a2 + x2


@triton.jit
def t_recurrence(a, x, out, h, da, T: tl.constexpr, N: tl.constexpr, BACK: tl.constexpr):
    """A scan of 32 steps at a time. With BACK, `x` is the gradient of `h`, and time runs the other way."""
    lanes = tl.program_id(0) // (N // 32) * T * N + tl.program_id(0) % (N // 32) * 32 + tl.arange(0, 32)[None]
    steps, state = tl.arange(0, 32)[:, None], tl.zeros((1, 32), tl.float32)
    for start in tl.range(0, T, 32, num_stages=3):
        t = T - 1 - start - steps if BACK else start + steps
        gates = tl.load(a + (t + 1) * N + lanes, t + 1 < T, 0) if BACK else tl.load(a + t * N + lanes)
        gates, totals = tl.associative_scan((gates, tl.load(x + t * N + lanes)), 0, t_chain)
        totals += gates * state
        tl.store(out + t * N + lanes, totals)
        if BACK:
            tl.store(da + t * N + lanes, totals * tl.load(h + (t - 1) * N + lanes, t > 0, 0))
        state = tl.sum(tl.where(steps == 31, totals, 0), 0)[None]


def peer_recurrence(a, x, grad=None):
    batch, length, width = x.shape
    launch(
        t_recurrence, batch * width // 32, a, x, h := empty(x), h, h, warps=2, T=length, N=width, BACK=False
    )
    if grad is None:
        return h
    dx, da = empty(x), empty(a)
    launch(t_recurrence, batch * width // 32, a, grad, dx, h, da, warps=2, T=length, N=width, BACK=True)
    return da, dx


@triton.jit
def t_lookup_back(ids, grad, out, N: tl.constexpr):
    lanes = tl.arange(0, N)
    row = tl.load(grad + tl.program_id(0) * N + lanes)
    tl.atomic_add(out + tl.load(ids + tl.program_id(0)) * N + lanes, row, sem="relaxed")


def peer_lookup_back(ids, table, grad):
    launch(t_lookup_back, len(ids), ids, grad, out := torch.zeros_like(table), warps=8, N=table.shape[1])
    return (out,)
