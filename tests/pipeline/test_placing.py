"""How batches reach the devices under JAX's own settings."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import viewgrain as vg
from support import assert_same, take
from viewgrain.pipeline import agreement, hosts


@pytest.fixture
def ds(pictures):
    return vg.recipes.classification(vg.open(pictures), 8)


def mesh(kind=AxisType.Auto):
    return jax.make_mesh((2, 2), ("data", "model"), axis_types=(kind,) * 2)


@pytest.fixture(params=["in this thread", "everywhere"])
def guard(request):
    if request.param == "in this thread":
        with jax.transfer_guard("disallow"):
            yield
    else:
        jax.config.update("jax_transfer_guard", "disallow")
        yield
        jax.config.update("jax_transfer_guard", "allow")


@pytest.mark.parametrize("options", [{}, {"threads": 0}, {"microbatches": 2}], ids=str)
def test_batches_pass_the_transfer_guard(ds, guard, options):
    placed, plain = (vg.batches(ds, 8, sharding=each, **options) for each in (NamedSharding(mesh(), P("data")), None))
    assert_same(jax.device_get(take(placed, 4)), take(plain, 4))
    assert_same(jax.device_get(take(placed.batch(2), 2)), take(plain.batch(2), 2))
    with pytest.raises(Exception, match="Disallowed host-to-device"):
        jax.numpy.sin(np.zeros(2))


def test_batches_are_stacked_on_their_own_mesh(ds):
    with jax.set_mesh(mesh(AxisType.Explicit)):
        stacks = take(vg.batches(ds, 8, sharding=NamedSharding(mesh(), P("model"))).batch(2), 2)
    assert stacks[1]["image"].sharding == NamedSharding(mesh(), P(None, "model"))
    assert_same(jax.device_get(stacks), take(vg.batches(ds, 8).batch(2), 2))


def test_long_values_that_differ_between_hosts_are_cut_short(monkeypatch):
    def with_another_host(values):
        if values.dtype != np.uint8:  # The length of the text, and then hashes.
            return np.stack([values, np.where(np.arange(len(values)) > 0, ~values, values)])
        return np.stack([values, np.frombuffer(values.tobytes().replace(b"150", b"999"), np.uint8)])

    monkeypatch.setattr(agreement, "_gathered", with_another_host)
    with pytest.raises(ValueError, match=r"steps is ... 149 150 151 .* on host 0 and ... 149 999 151 ") as caught:
        agreement.compare({"steps": " ".join(map(str, range(300)))})
    assert len(str(caught.value)) < 500


def test_a_bare_spec_is_put_on_the_mesh_that_is_set():
    whole = NamedSharding(mesh(), P())
    with jax.set_mesh(mesh()):
        found = hosts.resolved({"label": whole, "context": {"image": P("data", "model")}})
    assert found == {"label": whole, "context": {"image": NamedSharding(mesh(), P("data", "model"))}}
    with pytest.raises(ValueError, match=r"jax\.set_mesh"):
        hosts.resolved({"image": P("data")})


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("sharding", [P("data"), {"image": P("data", "model")}], ids=["one", "by key"])
def test_batches_take_a_bare_spec_on_the_mesh_of_their_call(ds, guard, kind, sharding):
    with jax.set_mesh(mesh(kind)):
        placed = vg.batches(ds, 8, sharding=sharding)
        stacks = take(placed.batch(2), 2)
    with jax.set_mesh(jax.make_mesh((4,), ("other",))):
        batches = take(placed, 4)
    assert {batch["label"].sharding for batch in batches} == {NamedSharding(mesh(kind), P("data"))}
    assert_same(jax.device_get(batches), take(vg.batches(ds, 8), 4))
    assert_same(jax.device_get(stacks), take(vg.batches(ds, 8).batch(2), 2))
    with pytest.raises(ValueError, match=r"jax\.set_mesh"):
        vg.batches(ds, 8, sharding=sharding)
