"""Attacks, estimates and certificates give one device's results on several, and on two hosts."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np

import lipjax


@functools.cache
def results():
    rng = np.random.default_rng(0)
    x = rng.random((211, 4, 4, 2), "float32")  # A prime: no number of devices divides it.
    kernel, dense = (rng.normal(size=s).astype("float32") for s in ((3, 3, 2, 3), (48, 3)))

    def f(x):
        layout = ("NHWC", "HWIO", "NHWC")
        maps = jax.lax.conv_general_dilated(x - 0.5, kernel, (1, 1), "SAME", None, None, layout)
        return jnp.tanh(maps).reshape(len(x), -1) @ dense

    y = lipjax.predict(f, x).argmax(1)
    attack = lipjax.attack(f, x, y, 0.1, 2, "pgd", steps=4, restarts=1)
    assert 0.1 < attack.accuracy < 0.9
    return {
        "inputs": attack.inputs,
        "success": attack.success,
        "estimates": lipjax.local_lipschitz(f, x, norm=2, steps=3).per_example,
        "radii": lipjax.certify(f, x, y).radius,
    }


def assert_same_as_here(path):
    with np.load(path) as theirs:
        for name, ours in results().items():
            np.testing.assert_allclose(theirs[name], ours, rtol=1e-3, atol=1e-4, err_msg=name)


def test_three_devices_equal_one(tmp_path):
    from processes import started

    with started(__file__, tmp_path / "0.npz", devices=3) as process:
        assert process.wait(timeout=240) == 0
    assert_same_as_here(tmp_path / "0.npz")


def test_two_hosts_both_get_the_whole_result(tmp_path):
    from processes import free_loopback_address, started

    address = free_loopback_address()
    with (
        started(__file__, tmp_path / "0.npz", address, 0) as first,
        started(__file__, tmp_path / "1.npz", address, 1) as second,
    ):
        assert (first.wait(timeout=240), second.wait(timeout=240)) == (0, 0)
    assert_same_as_here(tmp_path / "0.npz")
    assert_same_as_here(tmp_path / "1.npz")


if __name__ == "__main__":
    path, *host = sys.argv[1:]
    if host:
        jax.distributed.initialize(host[0], 2, int(host[1]))
    assert jax.device_count() > 1
    np.savez(path, **results())
