import jax
import jax.numpy as jnp
import pytest
import torch
from corpus.small import apply
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from judges import libtpu_report

import torch_pallas as tp


@tp.kernel(mutates=("cache",))
def write_pages(new, cache, pages):
    def body(pages, new, old, out):
        out[...] = new[...]

    return pl.pallas_call(
        body,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(len(pages),),
            in_specs=[
                pl.BlockSpec((None, 8, 128), lambda i, pages: (i, 0, 0)),
                pl.BlockSpec(memory_space=pl.ANY),
            ],
            out_specs=pl.BlockSpec((None, 8, 128), lambda i, pages: (pages[i], 0, 0)),
        ),
        out_shape=jax.ShapeDtypeStruct(cache.shape, cache.dtype),
        input_output_aliases={2: 0},
    )(pages, new, cache)


@tp.kernel(mutates={"b": 0, "a": 1})
def swap_and_add(a, b):
    return a, b, apply(jnp.add, a, b), a - b


@pytest.mark.parametrize("view", [lambda base: base[1], lambda base: base[:, 2]])
@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_views_are_updated_and_the_version_is_bumped(device, mode, view, compiled):
    expected, new = torch.randn(4, 4, 8, 128), torch.randn(2, 8, 128)
    base, pages = expected.clone().to(device), torch.tensor([3, 1], dtype=torch.int32)

    # openxla crashes on any graph that updates a view which was passed in, so the view is taken inside.
    def update(new, base, pages):
        return write_pages(new, view(base), pages)

    function = update if mode == "eager" else compiled(update, device)
    for step in range(2):
        version = base._version
        assert function(new.to(device) + step, base, pages.to(device)) is None
        view(expected)[pages.long()] = new + step
        assert base._version > version
        torch.testing.assert_close(base.cpu(), expected)


@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_new_values_are_the_results_that_are_named(device, mode, compiled):
    a, b = torch.full((4,), 5.0, device=device), torch.full((4,), 2.0, device=device)
    total, difference = (swap_and_add if mode == "eager" else compiled(swap_and_add, device))(a, b)
    assert [tensor[0].item() for tensor in (a, b, total, difference)] == [2, 5, 7, 3]


def test_a_pytree_argument_is_updated():
    kernel = tp.kernel(lambda kv, x: ((kv[0] + x, kv[1] - x), x * 2), mutates=("kv",))
    kv = torch.zeros(2), torch.zeros(2)
    assert [tensor[0].item() for tensor in (kernel(kv, torch.ones(2)), *kv)] == [2, 1, -1]


@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_gradients_pass_through_an_update(mode, compiled):
    square = tp.kernel(lambda state: apply(jnp.square, state), mutates=("state",))

    def function(x):
        state = x + 1
        square(state)
        return state.sum()

    x = torch.randn(8, requires_grad=True)
    (function if mode == "eager" else compiled(function))(x).backward()
    torch.testing.assert_close(x.grad, 2 * (x + 1))


def test_an_update_invalidates_a_saved_tensor():
    weight, a = torch.ones(4, requires_grad=True), torch.ones(4)
    loss = (weight * a).sum()
    swap_and_add(a, torch.zeros(4))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_aliased_update_copies_no_cache_on_a_v5e():
    cache = torch.empty(4096, 8, 128, device="meta")
    arguments = cache[:2], cache, torch.empty(2, dtype=torch.int32, device="meta")
    report = libtpu_report(tp.lower(write_pages, arguments, target="v5e"))
    assert report.alias_bytes == cache.nbytes and report.temp_bytes < cache.nbytes / 100


def test_an_aliased_update_copies_no_cache_in_a_whole_v5e_step(xla):
    cache, new = torch.zeros(4096, 8, 128).to("xla"), torch.ones(2, 8, 128).to("xla")
    pages = torch.tensor([3, 1], dtype=torch.int32).to("xla")
    lowered = tp.lower_step(lambda: write_pages(new * 2, cache, pages), target="v5e")
    assert cache.sum().item() == 4096
    report = libtpu_report(lowered)
    assert report.alias_bytes == cache.nbytes and report.temp_bytes < cache.nbytes / 100


@pytest.mark.parametrize(
    "a, message",
    [
        (torch.ones(4, requires_grad=True), "leaf that requires grad"),
        (torch.ones(1).expand(4), "is expanded"),
    ],
)
def test_a_tensor_that_cannot_be_written_is_refused_before_any_is(a, message):
    b = torch.zeros(4)
    with pytest.raises(tp.KernelError, match=f"`a` in place, but it .*{message}"):
        swap_and_add(a, b)
    assert not b.any()


def test_wrong_names_and_wrong_new_values_are_refused():
    with pytest.raises(tp.KernelError, match="'cahce'"):
        tp.kernel(lambda cache: cache, mutates=("cahce",))
    with pytest.raises(tp.KernelError, match=r"`cache` is float32\[4\] and its new value is float32\[2\]"):
        tp.kernel(lambda cache: cache[:2], mutates=("cache",))(torch.ones(4))


def attend(query, cache, pages):
    """As serving kernels do, it returns the cache last, and updates it through another shape."""

    def body(pages, query, old, out, new):
        out[...] = query[...] + 1
        new[...] = query[...]

    by_step = pl.BlockSpec((8, 128), lambda i, pages: (i, 0))
    specs = (
        [by_step, pl.BlockSpec(memory_space=pl.ANY)],
        [by_step, pl.BlockSpec((8, 128), lambda i, pages: (pages[i], 0))],
    )
    rows = query.reshape(-1, 128), cache.reshape(-1, 128)
    out, new = pl.pallas_call(
        body,
        grid_spec=pltpu.PrefetchScalarGridSpec(1, (len(pages),), *specs),
        out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in rows],
        input_output_aliases={2: 1},
    )(pages, *rows)
    return out.reshape(query.shape), new.reshape(cache.shape)


attend_in_place = tp.kernel(jax.jit(attend, donate_argnames="cache"), mutates="cache")


@pytest.mark.parametrize("mode", ["eager", "compiled"])
@pytest.mark.parametrize("size", [2, 128], ids=["as large as the output", "large"])
def test_a_cache_that_is_returned_last_is_found_by_its_alias(device, mode, size, compiled):
    query, expected = torch.randn(2, 8, 128), torch.randn(size, 8, 128)
    cache, pages = expected.clone().to(device), torch.tensor([1, 0], dtype=torch.int32)
    function = attend_in_place if mode == "eager" else compiled(attend_in_place, device)
    out = function(query.to(device), cache, pages.to(device))
    expected[pages.long()] = query
    torch.testing.assert_close((out.cpu(), cache.cpu()), (query + 1, expected))


def test_the_cpu_needs_no_room_for_a_cache_that_is_returned_last():
    args = torch.ones(1, 8, 128), torch.zeros(128, 8, 128), torch.zeros(1, dtype=torch.int32)
    assert tp.lower(attend_in_place, args, target="cpu").compile().temp_bytes < args[1].nbytes / 8


def test_new_values_are_taken_out_of_nested_results():
    def step(x, k, v):
        loop = lambda i, k: k.at[i].add(x[0])
        return {"out": k + v, "kv": (jax.lax.fori_loop(0, 2, loop, k), v.at[2].set(7.0)), "sum": x.sum()}

    k, v = torch.zeros(3), torch.ones(3)
    rest = tp.kernel(step, mutates=("v", "k"))(torch.ones(2), k, v)
    assert {name: x.tolist() for name, x in rest.items()} == {"out": [1, 1, 1], "sum": 2}
    assert (k.tolist(), v.tolist()) == ([1, 1, 0], [1, 1, 7])


def test_a_later_new_value_with_no_alias_must_be_the_only_one_that_fits():
    state = torch.ones(4)
    total = tp.kernel(lambda state: (state.sum(), state * 3), mutates="state")(state)
    assert (total.item(), state.tolist()) == (4, [3] * 4)
    for function in (
        lambda state: (state.sum(), state * 3, state + 1),
        lambda state: (state[0], jnp.ones(4)),
    ):
        with pytest.raises(tp.KernelError, match="`state` in place|new values? of `?state"):
            tp.kernel(function, mutates="state")(state)


def test_a_backward_of_the_users_sees_the_results_as_they_are_returned():
    kernel = tp.kernel(lambda x, state: (x.sum(), state + x), mutates="state")
    kernel.backward(lambda grad, out, x, state: (jnp.full_like(x, 5) * grad[0] + grad[1], grad[1]))
    x, state = torch.ones(4, requires_grad=True), torch.zeros(4)
    (kernel(x, state) + 2 * state.sum()).backward()
    assert x.grad.tolist() == [7] * 4


@pytest.mark.parametrize("mode", ["lazy", "eager", "openxla"])
def test_a_decode_step_on_xla_tensors_reuses_the_memory_of_the_cache(xla, mode, compiled):
    step = compiled(attend_in_place, "xla") if mode == "openxla" else attend_in_place
    cache, query = torch.zeros(128, 8, 128).to("xla"), torch.ones(1, 8, 128).to("xla")
    xla.sync(wait=True)
    address = xla._XLAC._unsafe_buffer_pointer(cache)
    with xla.experimental.eager_mode_context(mode == "eager"):
        for page in range(3):
            before = cache.sum()  # which a lazy graph has yet to compute
            step(query, cache, torch.tensor([page], dtype=torch.int32).to("xla"))
            xla.sync(wait=True)
            assert before.item() == page * 1024
            assert xla._XLAC._unsafe_buffer_pointer(cache) == address
    assert cache.sum().item() == 3 * 1024


def test_a_compiled_step_donates_no_tensor_that_it_only_reads(xla, compiled):
    def step(query, cache, source, pages):
        copy = source.clone()
        cache.copy_(source)
        return attend_in_place(query, copy, pages), attend_in_place(query, cache, pages), copy

    cache, source = torch.zeros(128, 8, 128).to("xla"), torch.ones(128, 8, 128).to("xla")
    query, pages = torch.zeros(1, 8, 128).to("xla"), torch.zeros(1, dtype=torch.int32).to("xla")
    *_, copy = compiled(step, "xla")(query, cache, source, pages)
    assert [x.sum().item() / 1024 for x in (source, cache, copy)] == [128, 127, 127]
