"""`tp.tune` and `@tp.kernel(tune=...)`."""

import pickle
import warnings

import jax
import jax.numpy as jnp
import pytest
import torch
from corpus.processes import run_python
from costs.kernels import by_rows, column_sums, matmul, meta
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from judges import needs_passes
from torch.testing import assert_close

import torch_pallas as tp

ROWS = {"rows": (8, 384, 256)}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_PALLAS_CACHE_DIR", str(tmp_path / "cache"))


def tune(function, *args, space=ROWS, statics=None, **options):
    return tp.tune(tp.kernel(function), args, statics, space=space, **{"progress": False, **options})


def refusals(tuning):
    return {tuple(t.statics.values())[0]: t.refusal for t in tuning.trials if t.refusal}


def test_the_best_is_the_fastest_by_the_estimate_that_lower_gives():
    x, space = meta(512, 512), {"bm": (128, 256), "bk": (128, 512), "bn": (128, 256)}
    tuning, kernel = tune(matmul, x, x, space=space), tp.kernel(matmul)
    times = [tp.lower(kernel, (x, x), trial.statics).estimate().seconds for trial in tuning.trials]
    assert [trial.seconds for trial in tuning.trials] == times
    assert (tuning.method, tuning.target, tuning.seconds) == ("roofline", "v5e", min(times))
    assert tuning.best == tuning.trials[times.index(min(times))].statics
    assert tuning.ranked[0].compared
    assert str(tuning).startswith("matmul on v5e: the best of 8 is bm=")
    assert tuning._repr_html_().count("<tr>") == 9


def in_chunks(x, rows):
    def body(x, out):
        add = lambda i, total: total + x[pl.ds(i * rows, rows)].sum(0, keepdims=True)
        out[...] = jax.lax.fori_loop(0, len(x) // rows, add, jnp.zeros(out.shape))

    return pl.pallas_call(body, jax.ShapeDtypeStruct((1, x.shape[1]), x.dtype))(x)


@pytest.mark.parametrize("function", [by_rows, column_sums, in_chunks])
def test_a_block_that_drops_the_tail_is_rejected_though_it_comes_first_and_the_inputs_are_zero(function):
    tuning = tune(function, torch.zeros(1024, 128), space={"rows": (640, 8, 256)})
    assert refusals(tuning) == {640: "It changes the result: it drops a tail, and never reads x[640:1024]."}
    assert tuning.trials[0].seconds is None
    assert tuning.trials[0].estimate < tuning.seconds
    assert "rows=640: It changes the result" in str(tuning)


def test_padding_that_gets_into_a_sum_is_found_by_running_and_harmless_padding_is_kept():
    x, space, statics = meta(1024, 128), {"rows": (384, 256)}, {"count": pl.cdiv}
    assert "is nan and the reference has" in refusals(tune(column_sums, x, space=space, statics=statics))[384]
    assert not refusals(tune(by_rows, x, space=space, statics=statics))


def test_a_tail_that_xla_takes_over_is_no_fault_and_one_that_it_cuts_off_is():
    def with_rest(x, rows):
        whole = len(x) // rows * rows
        return column_sums(x, rows) + x[whole:].sum(0)

    assert not refusals(tune(with_rest, meta(1024, 128)))
    cut = lambda x, rows=8: column_sums(x[: len(x) // rows * rows], rows)
    assert list(refusals(tune(cut, meta(1024, 128)))) == [384]


def test_a_static_that_changes_values_or_shapes_is_rejected():
    centred = lambda x, rows=8: by_rows(x, rows, lambda block: block - block.mean(0))
    assert "the worst element" in refusals(tune(centred, meta(512, 128), space={"rows": (8, 256)}))[256]
    partial = lambda x, rows=8: by_rows(x, rows)[::rows]
    refusal = refusals(tune(partial, meta(512, 128), space={"rows": (8, 256)}))[256]
    assert "result f32[2, 128], and rows=8 gives result f32[64, 128]" in refusal


def test_tolerance_admits_a_less_exact_candidate():
    rounded = lambda x, dtype=jnp.float32: by_rows(x.astype(dtype), 256).astype(x.dtype)
    space = {"dtype": (jnp.float32, jnp.bfloat16)}
    assert list(refusals(tune(rounded, meta(512, 128), space=space))) == [jnp.bfloat16]
    assert not refusals(tune(rounded, meta(512, 128), space=space, tolerance=0.01))


def test_what_does_not_trace_or_fit_is_rejected_and_a_call_too_large_to_run_says_so():
    def checked(x, rows):
        assert rows % 8 == 0, "rows must be a multiple of 8"
        return by_rows(x, rows, lambda block: block @ block.T @ block)

    with pytest.warns(tp.KernelWarning, match="not compared.*too large"):
        tuning = tune(checked, meta(2**26, 1024), space={"rows": (4, 128, 2**16, 192)})
    assert tuning.best == {"rows": 128}
    assert not any(trial.compared for trial in tuning.trials)
    found = refusals(tuning)
    assert "multiple of 8" in found[4] and "VMEM" in found[2**16] and "drops a tail" in found[192]


def test_what_lowering_refuses_is_rejected():
    def spectrum(x, how):
        return by_rows(x, 8, (lambda b: jnp.fft.ifft(jnp.fft.fft(b)).real) if how == "fft" else lambda b: b)

    tuning = tune(spectrum, meta(16, 128), space={"how": ("copy", "fft")})
    assert list(refusals(tuning)) == ["fft"]
    assert "changes the result" not in refusals(tuning)["fft"]


@needs_passes
def test_the_judge_is_named():
    assert tune(by_rows, meta(256, 128), space={"rows": (8, 256)}).judge in ("layout passes", "libtpu")


def test_only_leaders_of_a_large_space_are_run():
    tuning = tune(
        lambda x, rows, unused: by_rows(x, rows),
        meta(512, 128),
        space={"rows": (8, 16, 32, 64, 128, 256, 512), "unused": (0, 1)},
    )
    assert [trial.pruned for trial in tuning.ranked] == [False] * 12 + [True] * 2
    assert all(trial.compared != trial.pruned for trial in tuning.trials)


def test_the_backward_counts_and_its_gradients_are_compared():
    kernel, x = tp.kernel(lambda x, rows=8: by_rows(x, rows)), meta(1024, 128)
    options = {"space": {"rows": (8, 256, 512)}, "progress": False}
    forward, both = (tp.tune(kernel, (x,), backward=choice, **options) for choice in (False, True))
    parts = [
        tp.lower(kernel, (x,), both.best, backward=choice).estimate().seconds for choice in (False, True)
    ]
    assert forward.seconds < both.seconds == pytest.approx(sum(parts), rel=0.01)
    kernel.backward(lambda grad, out, x, rows=8: 2 * grad * (rows != 512))
    assert "the gradient of `x`" in refusals(tp.tune(kernel, (x,), backward=True, **options))[512]


def test_a_gpu_is_tuned_by_its_estimate():
    x = meta(256, 256)
    tuning = tune(matmul, x, x, space={"bm": (64, 96), "bk": (64,), "bn": (64,)}, target="sm80")
    assert (tuning.method, tuning.best["bm"], list(refusals(tuning))) == ("roofline", 64, [96])


def test_the_device_is_timed_when_it_is_there(device):
    def repeated(x, turns):
        again = lambda block: jax.lax.fori_loop(0, turns, lambda _, b: jnp.sort(b, axis=1), block)
        return by_rows(x, 8, again)

    x = torch.randn(8, 128, device=device)
    lazy = x + 1
    tuning = tune(repeated, x, space={"turns": (300, 1)}, target=None if device in ("cuda", "tpu") else "cpu")
    assert (tuning.method, tuning.best) == ("timing", {"turns": 1})
    if device == "xla":
        from torch_pallas._private import torch_xla_api

        assert torch_xla_api.pending([lazy])


def test_the_callers_indices_are_used():
    def lookup(x, ids, rows):
        return by_rows(x[ids - 1000], rows) / (ids[:, None] >= 1000) * (ids[:, None] >= 1000)

    with warnings.catch_warnings(action="error", category=tp.KernelWarning):
        tuning = tune(lookup, torch.randn(16, 128), torch.arange(1000, 1016).int(), space={"rows": (8, 16)})
    assert all(trial.compared for trial in tuning.trials)


def test_the_outcome_is_kept_on_disk_for_the_same_programs_alone(capsys):
    x, scale = meta(1024, 128), 2
    scaled = lambda x, rows: by_rows(x, rows, lambda block: block * (scale if rows == 256 else 2))
    first, second = (tune(scaled, x, target="cpu", progress=True) for _ in range(2))
    assert first.trials == second.trials and first.method == "timing"  # a clock never gives the same twice
    assert (
        "[1/3] tuning lambda for cpu: tracing rows=8".replace("lambda", first.name) in capsys.readouterr().err
    )
    scale = 3
    assert 256 in refusals(tune(scaled, x, target="cpu"))
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": {}}, "the space is empty"),
        ({"space": None}, "there is no space"),
        ({"space": [8, 16]}, "not a dict"),
        ({"space": {"rows": ()}}, "`rows` has no values"),
        ({"space": {"rows": 8}}, "where a tuple, list or range"),
        ({"space": {"rows": "8"}}, "where a tuple, list or range"),
        ({"space": {"row": (8,)}}, "no keyword parameter 'row'"),
        ({"space": {"rows": ({8},)}}, "not hashable"),
        ({"space": {"rows": (torch.ones(1),)}}, "holds a tensor"),
        ({"space": {"rows": range(10**9)}}, "over 10,000 candidates"),
        ({"space": {"x": (1,)}}, "`x` is both in the space and among the arguments"),
        ({"statics": {"rows": 8}}, "`rows` is both"),
        ({"statics": {"columns": 8}}, "called wrongly"),
        ({"space": {"rows": (384, 0)}}, "(?s)no candidate is left of 2.*rows=384: It changes.*rows=0: "),
        ({"target": "v9"}, "no target called"),
        ({"target": "sm86"}, "no estimate for sm86"),
        ({"tolerance": float("nan")}, "not a number from 0 up"),
    ],
)
def test_bad_input_names_its_cause(options, message):
    with pytest.raises(tp.KernelError, match=message):
        tune(by_rows, meta(1024, 128), **options)


def test_a_space_in_which_every_block_drops_a_tail_is_warned_of():
    with pytest.warns(tp.KernelWarning, match=r"even the reference never reads x\[768:1000\]"):
        tune(column_sums, meta(1000, 128), space={"rows": (256, 384)})


@tp.kernel(tune={"rows": (8, 384, 256)})
def sums(x, rows):
    return column_sums(x, rows)


def rows_in(lowered):
    return lowered.program.calls[0].inputs[0].block_shape[0]


def test_a_call_gets_the_best_for_its_shapes_unless_it_gives_its_own(device):
    assert [rows_in(tp.lower(sums, (meta(size, 128),))) for size in (512, 1152, 1000)] == [256, 384, 8]
    assert rows_in(tp.lower(sums, (meta(512, 128), 16))) == 16
    assert tp.tune(sums, (meta(512, 128),), progress=False).best == {"rows": 256}
    x = torch.randn(512, 128, device=device, requires_grad=True)
    total = sums(x)
    total.sum().backward()
    assert_close(total.cpu(), x.cpu().sum(0, keepdim=True), atol=1e-4, rtol=1e-4)
    assert_close(x.grad.cpu(), torch.ones(512, 128))
    assert sums(meta(2**30, 128)).shape == (1, 128)


def test_a_reference_is_not_given_what_tuning_chose():
    tp.testing.assert_matches(sums, lambda x: x.sum(0, keepdim=True), (torch.randn(512, 128),), compile=False)


def test_the_decorator_checks_its_space():
    with pytest.raises(tp.KernelError, match="no keyword parameter 'block'"):
        tp.kernel(by_rows, tune={"block": (8,)})


def test_a_rule_an_update_a_pickle_and_vmap_keep_the_choice():
    kernel, seen = tp.kernel(by_rows, tune={"rows": (16, 24)}), []
    kernel.backward(lambda grad, out, x, rows: seen.append(rows) or 2 * grad)
    kernel(torch.ones(32, 128, requires_grad=True)).sum().backward()
    assert seen[-1] == 16  # the search traced the rule for every candidate
    x = torch.ones(32, 128)
    tp.kernel(lambda x, rows: by_rows(x, rows), mutates="x", tune={"rows": (16, 24)})(x)
    assert_close(x, torch.full_like(x, 2))
    copy = pickle.loads(pickle.dumps(tp.kernel(column_sums, tune={"rows": (24, 16)})))
    assert_close(torch.vmap(copy)(torch.ones(2, 32, 128)), torch.full((2, 1, 128), 32.0))


def test_a_nested_call_is_tuned_for_its_callers_target():
    outer = tp.kernel(lambda x: sums(2 * x))
    assert rows_in(tp.lower(outer, (meta(1152, 128),))) == 384
    assert_close(outer(torch.ones(512, 128)), torch.full((1, 128), 1024.0))


def test_with_fallback_a_kernel_that_no_candidate_saves_still_runs():
    spectrum = lambda x, rows: by_rows(x, rows, lambda b: jnp.fft.fft(b).real)
    with pytest.raises(tp.KernelError, match="no candidate is left"):
        tp.lower(tp.kernel(spectrum, tune={"rows": (8, 16)}), (meta(16, 128),))
    with pytest.warns(tp.KernelWarning, match="plain XLA"):
        assert not tp.lower(
            tp.kernel(spectrum, tune={"rows": (8, 16)}, fallback=True), (meta(16, 128),)
        ).payloads


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_graph_tunes_for_each_shape(compiled, dynamic):
    function = compiled(lambda x: sums(x) + 1, dynamic=dynamic)
    for size in (1536, 1000):
        x = torch.ones(size, 128, requires_grad=True)
        total = function(x)
        total.sum().backward()
        assert_close(total, torch.full((1, 128), size + 1.0))
        assert_close(x.grad, torch.ones_like(x))


class Sums(torch.nn.Module):
    def forward(self, x):
        return sums(x)


@pytest.mark.slow
def test_an_export_keeps_its_choice_and_tunes_again_for_other_shapes(tmp_path):
    shapes = ({0: torch.export.Dim("rows", min=8)},)
    program = torch.export.export(Sums(), (torch.ones(768, 128),), dynamic_shapes=shapes)
    assert '"tuned":["cpu","rows"]' in str(program.graph)
    torch.export.save(program, tmp_path / "sums.pt2")
    script = f"""
import torch, costs.test_tuning
module = torch.export.load({str(tmp_path / "sums.pt2")!r}).module()
print([int(module(torch.ones(size, 128))[0, 0]) for size in (768, 1000)])
"""
    assert run_python(script, TORCH_PALLAS_CACHE_DIR="").strip() == "[768, 1000]"


def test_a_lowered_step_is_tuned_for_its_chip(xla):
    kernel, x = tp.kernel(by_rows, tune={"rows": (8, 1024, 384)}), torch.ones(2048, 128, device="xla")
    [part] = [part for part in tp.lower_step(kernel, x).estimate().kernels if part.is_kernel]
    assert part.steps == 2


def test_a_kernel_that_uses_a_part_on_purpose_is_not():
    def first_row(x, unused):
        def body(x, out):
            out[...] = x[:1]

        return pl.pallas_call(body, jax.ShapeDtypeStruct((1, 128), x.dtype))(x)

    with warnings.catch_warnings(action="error", category=tp.KernelWarning):
        assert not refusals(tune(first_row, meta(8, 128), space={"unused": (0, 1)}))


def test_a_call_that_needs_gradients_is_ranked_with_its_backward():
    """The rule's blocks are large where the forward's are small, and it has the more work."""
    kernel = tp.kernel(lambda x, rows: by_rows(x, rows), tune={"rows": (256, 512)})
    slow = tp.kernel(lambda grad, rows: by_rows(grad, {256: 512, 512: 8}[rows]))
    kernel.backward(lambda grad, out, x, rows: slow(grad, rows))
    x = torch.ones(8192, 128, requires_grad=True)
    assert tp.tune(kernel, (x,), progress=False).best == {"rows": 256}
    assert tp.tune(kernel, (x,), backward=False, progress=False).best == {"rows": 512}
    assert rows_in(tp.lower(kernel, (x,))) == 256 and rows_in(tp.lower(kernel, (x.detach(),))) == 512
    with torch.no_grad():
        assert rows_in(tp.lower(kernel, (x,))) == 512


def test_a_tuned_kernel_with_no_backward_still_runs_forward_on_a_tensor_that_requires_grad():
    kernel = tp.kernel(lambda x, rows: by_rows(x, rows), tune={"rows": (16, 32)})

    @kernel.backward
    def refuse(grad, out, x, rows):
        raise NotImplementedError("not yet")

    assert_close(kernel(torch.ones(32, 128, requires_grad=True)), torch.full((32, 128), 2.0))


def test_the_values_of_integers_decide_the_ranking_and_are_part_of_the_caches_key():
    def head(x, count, rows):
        def body(count, x, out):
            def turn(i, _):
                part = pl.ds(i * rows, rows)
                out[part] = jnp.where(jnp.arange(rows)[:, None] + i * rows < count[0], jnp.sin(x[part]), 0)

            out[...] = jnp.zeros_like(out)
            jax.lax.fori_loop(0, pl.cdiv(count[0], rows), turn, None)

        specs = [pl.BlockSpec(memory_space=pltpu.SMEM), pl.BlockSpec()]
        return pl.pallas_call(body, jax.ShapeDtypeStruct(x.shape, x.dtype), in_specs=specs)(count, x)

    kernel = tp.kernel(head, tune={"rows": (8, 512)})
    best = lambda n: (
        tp.tune(kernel, (meta(512, 128), torch.tensor([n], dtype=torch.int32)), progress=False).best
    )
    assert (best(8), best(512)) == ({"rows": 8}, {"rows": 512})
