"""Running any model fast: tracing, tuned kernels, batching and devices."""

from lipjax.execution.batching import predict
from lipjax.execution.graph import Model
from lipjax.execution.logits import as_logits
from lipjax.execution.tuning import tuned

__all__ = ["Model", "as_logits", "predict", "tuned"]
