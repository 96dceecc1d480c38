import subprocess
import sys

import lipjax

_PROBE = """
import os, sys, lipjax
assert "jax" not in sys.modules
import jax, numpy as np
before = dict(jax.config.values), dict(os.environ)
for name in lipjax.__all__:
    getattr(lipjax, name)
lipjax.audit(lambda x: x, np.float32([[0.6, 0.4]]), [0], eps=0.2)
assert not {"tensorflow_datasets", "ml_collections", "flax.nnx"} & set(sys.modules)
assert {name: jax.config.values[name] for name in before[0]} == before[0]
assert os.environ.get("XLA_FLAGS") == before[1].get("XLA_FLAGS")
"""


def test_the_library_needs_no_optional_package_and_changes_no_setting():
    subprocess.run([sys.executable, "-c", _PROBE], check=True)


def test_no_submodule_hides_a_function():
    functions = set(lipjax.__all__) - {"datasets", "errors", "models", "training"}
    assert [name for name in functions if not callable(getattr(lipjax, name))] == []
