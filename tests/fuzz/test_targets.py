import numpy as np
import pytest
from targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_each_seed_is_read_and_damage_is_read_or_refused(tmp_path, name):
    target, rng = TARGETS[name], np.random.default_rng(0)
    for seed in target.seeds(tmp_path):
        assert target.is_read(seed, tmp_path)
        for _ in range(10):
            damaged = bytearray(seed)
            damaged[rng.integers(min(len(seed), 400))] = rng.integers(256)
            target.is_read(bytes(damaged[: rng.choice([len(seed), rng.integers(len(seed))])]), tmp_path)
